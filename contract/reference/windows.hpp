// Attention with a sink, and the pooling of blocks, in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

namespace samebits::reference {

inline std::vector<double> softmax(std::vector<double> logits) {
  const double top = std::ranges::max(logits);
  double sum = 0;
  for (double& value : logits) sum += value = std::exp(value - top);
  for (double& value : logits) value /= sum;
  return logits;
}

struct Mean {
  double value = 0;
  double magnitude = 0;  // The same mean of the absolute values.
};

// A weight past the last value, such as a sink's, adds nothing.
inline Mean weighted_mean(const std::vector<double>& weights, const std::vector<double>& values) {
  Mean mean;
  for (std::size_t i = 0; i < values.size(); ++i) {
    mean.value += weights[i] * values[i];
    mean.magnitude += weights[i] * std::abs(values[i]);
  }
  return mean;
}

}  // namespace samebits::reference
