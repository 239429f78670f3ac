#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "reference/dense.hpp"

namespace samebits::reference {

// Bit 7 is the sign, bits 6 to 3 the exponent, and bits 2 to 0 the mantissa.
inline double decode_e4m3(std::uint8_t byte) {
  const int exponent = byte >> 3 & 15;
  const int mantissa = byte & 7;
  if (exponent == 15 && mantissa == 7) return std::numeric_limits<double>::quiet_NaN();
  const double magnitude = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return byte >= 128 ? -magnitude : magnitude;
}

// The values of q[rows][k], which has one scale for each `block_rows` x 128 block.
inline std::vector<double> fp8_values(std::span<const std::uint8_t> q, const std::vector<double>& scale,
                                      std::size_t k, std::size_t block_rows) {
  std::vector<double> values(q.size());
  for (std::size_t i = 0; i < q.size(); ++i) {
    values[i] = decode_e4m3(q[i]) * scale[i / k / block_rows * ((k + 127) / 128) + i % k / 128];
  }
  return values;
}

inline std::vector<double> fp8_gemm(std::span<const std::uint8_t> a, const std::vector<double>& a_scale,
                                    std::span<const std::uint8_t> b, const std::vector<double>& b_scale,
                                    std::size_t k, const std::vector<double>& bias = {}) {
  return dense_gemm(fp8_values(a, a_scale, k, 1), fp8_values(b, b_scale, k, 128), k, bias);
}

}  // namespace samebits::reference
