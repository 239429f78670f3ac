// RMSNorm in float64.
#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

namespace samebits::reference {

// x is [rows, width]. The weight repeats along x, so it may be [width] or [heads, width].
inline std::vector<double> rms_norm(std::vector<double> x, const std::vector<double>& weight,
                                    std::size_t width, double epsilon) {
  for (std::size_t first = 0; first < x.size(); first += width) {
    double mean = 0;
    for (std::size_t i = first; i < first + width; ++i) mean += x[i] * x[i] / static_cast<double>(width);
    for (std::size_t i = first; i < first + width; ++i) {
      x[i] *= weight[i % weight.size()] / std::sqrt(mean + epsilon);
    }
  }
  return x;
}

}  // namespace samebits::reference
