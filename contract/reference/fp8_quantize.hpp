// The block quantizer in float64, for finite input.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

namespace samebits::reference {

// The nearest e4m3 value, ties to even: four significant bits, in steps of at least 2^-9, up to 448.
inline double nearest_e4m3(double x) {
  const double step = std::exp2(std::max(std::logb(x) - 3, -9.0));
  return std::clamp(std::nearbyint(x / step) * step, -448.0, 448.0);
}

struct Quantized {
  std::vector<double> q;
  std::vector<double> scale;
};

// x is [rows, columns]. A block is 128 columns by `block_rows`: 1 for activations, 128 for weights.
inline Quantized fp8_quantize(const std::vector<double>& x, std::size_t columns, std::size_t block_rows,
                              bool ue8m0) {
  const auto block_of = [&](std::size_t i) {
    return i / columns / block_rows * ((columns + 127) / 128) + i % columns / 128;
  };
  Quantized result{x, std::vector<double>(block_of(x.size() - 1) + 1, 1e-10 / 448)};
  for (std::size_t i = 0; i < x.size(); ++i) {
    result.scale[block_of(i)] = std::max(result.scale[block_of(i)], std::abs(x[i]) / 448);
  }
  if (ue8m0) {
    for (double& scale : result.scale) scale = std::exp2(std::ceil(std::log2(std::max(scale, 1e-10))));
  }
  for (std::size_t i = 0; i < x.size(); ++i) result.q[i] = nearest_e4m3(x[i] / result.scale[block_of(i)]);
  return result;
}

}  // namespace samebits::reference
