// Manifold-constrained hyper-connections in float64.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <span>

namespace samebits::reference {

// From 16 logits, row by row.
inline std::array<double, 16> sinkhorn(std::span<const double> logits, int rounds, double epsilon) {
  std::array<double, 16> matrix{};
  const auto normalise = [&](std::size_t between, std::size_t within, double extra) {
    for (std::size_t line = 0; line < 4; ++line) {
      double sum = extra;
      for (std::size_t i = 0; i < 4; ++i) sum += matrix[line * between + i * within];
      for (std::size_t i = 0; i < 4; ++i) matrix[line * between + i * within] /= sum;
    }
  };
  for (std::size_t i = 0; i < matrix.size(); ++i) matrix[i] = std::exp(logits[i]);
  normalise(4, 1, 0);
  for (double& value : matrix) value += epsilon;
  normalise(1, 4, epsilon);
  for (int round = 1; round < rounds; ++round) {
    normalise(4, 1, epsilon);
    normalise(1, 4, epsilon);
  }
  return matrix;
}

}  // namespace samebits::reference
