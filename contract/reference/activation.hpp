// SwiGLU in float64.
#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

namespace samebits::reference {

inline std::vector<double> swiglu(const std::vector<double>& gate, std::vector<double> up) {
  for (std::size_t i = 0; i < up.size(); ++i) up[i] *= gate[i] / (1 + std::exp(-gate[i]));
  return up;
}

}  // namespace samebits::reference
