// What the bytes of quantized caches stand for, in float64.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

namespace samebits::reference {

using Bytes = std::span<const std::uint8_t>;

inline double e4m3_value(std::uint8_t code) {
  const int exponent = code >> 3 & 15;
  const int fraction = code & 7;
  if (exponent == 15 && fraction == 7) return std::numeric_limits<double>::quiet_NaN();
  const double magnitude = exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10);
  return code >= 128 ? -magnitude : magnitude;
}

inline double f32_at(Bytes bytes, std::size_t offset) {
  float value = 0;
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

// Value `index` of codes that are packed two to a byte.
inline double e2m1_at(Bytes codes, std::size_t index) {
  constexpr std::array<double, 16> kValues{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return kValues.at(index % 2 == 0 ? codes[index / 2] % 16 : codes[index / 2] / 16);
}

// Of a key or a value.
inline std::vector<double> fp8_head(Bytes head) {
  std::vector<double> values(head.size() - 8);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = e4m3_value(head[i]) * f32_at(head, values.size());
  return values;
}

// The first 512 values of a row in FP8 or in NVFP4.
inline std::vector<double> quantized_latent(Bytes row) {
  std::vector<double> values(512);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = row.size() > 512 ? e4m3_value(row[i]) * f32_at(row, 512 + i / 128 * 4)
                                 : e2m1_at(row, i) * e4m3_value(row[256 + i / 16]) * f32_at(row, 292);
  }
  return values;
}

}  // namespace samebits::reference
