// RoPE in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <vector>

#include "samebits/rope.hpp"

namespace samebits::reference {

inline double rope_frequency(const RopeConfig& config, std::size_t pair) {
  const double plain =
      std::pow(config.theta, -2 * static_cast<double>(pair) / static_cast<double>(config.rotary_size));
  if (!config.llama3) return plain;
  const auto [factor, low, high, original_positions] = *config.llama3;
  const double wavelength = 2 * std::numbers::pi / plain;
  const double kept = (static_cast<double>(original_positions) / wavelength - low) / (high - low);
  return std::lerp(plain / factor, plain, std::clamp(kept, 0.0, 1.0));
}

// x is [tokens, heads, head_size].
inline std::vector<double> rope(std::vector<double> x, const std::vector<std::int32_t>& positions,
                                std::size_t head_size, const RopeConfig& config) {
  const std::size_t half = config.rotary_size / 2;
  for (std::size_t first = 0; first < x.size(); first += head_size) {
    const double position = positions[first / (x.size() / positions.size())];
    for (std::size_t i = 0; i < half; ++i) {
      const auto turned = std::complex(x[first + i], x[first + half + i]) *
                          std::polar(1.0, position * rope_frequency(config, i));
      x[first + i] = turned.real();
      x[first + half + i] = turned.imag();
    }
  }
  return x;
}

}  // namespace samebits::reference
