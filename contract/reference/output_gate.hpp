// Attention's output gate in float64.
#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

namespace samebits::reference {

inline std::vector<double> output_gate(std::vector<double> attended, const std::vector<double>& gate) {
  for (std::size_t i = 0; i < attended.size(); ++i) attended[i] /= 1 + std::exp(-gate[i]);
  return attended;
}

}  // namespace samebits::reference
