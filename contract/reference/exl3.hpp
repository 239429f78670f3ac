#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "samebits/exl3.hpp"

namespace samebits::reference {

inline double exl3_value(Exl3Codebook codebook, std::uint32_t state) {
  double exact = 0;
  if (codebook == Exl3Codebook::mul1) {
    double sum = 1024;
    for (std::uint32_t x = state * 0x83DCD12D; x != 0; x /= 256) sum += x % 256;
    exact = (sum * 1774 - 2721792) / 0x1p18;
  } else {
    const std::uint32_t x = codebook == Exl3Codebook::mcg ? state * 0xCBAC1FED : state * 89226354 + 64248484;
    const std::uint32_t z = (x & 0x8FFF8FFF) ^ 0x3B603B60;
    for (const std::uint32_t half : {z % 65536, z / 65536}) {  // Both are normal f16 numbers.
      exact +=
          std::ldexp(1024 + half % 1024, static_cast<int>(half / 1024 % 32) - 25) * (half < 32768 ? 1 : -1);
    }
  }
  int exponent = 0;
  const double fraction = std::frexp(exact, &exponent);
  return std::ldexp(std::nearbyint(fraction * 2048), exponent - 11);  // No value is an f16 subnormal.
}

// Q[K][N], row-major, from a trellis on the CPU.
inline std::vector<double> exl3_decode(const TensorView& trellis, Exl3Codebook codebook) {
  const std::int64_t n = trellis.shape[1] * 16;
  const std::int64_t ring = trellis.shape[2] * 16;
  std::vector<double> q(trellis.shape[0] * 16 * n);
  for (std::int64_t i = 0; i < trellis.shape[0]; ++i) {
    for (std::int64_t j = 0; j < trellis.shape[1]; ++j) {
      const auto* record = trellis.as<std::uint16_t>() + i * trellis.strides[0] + j * trellis.strides[1];
      // Each 32-bit word is read from its top bit down, and its high half is stored second.
      const auto bit = [&](std::int64_t p) -> std::uint32_t {
        return record[p / 16 ^ 1] >> (15 - p % 16) & 1;
      };
      for (std::int64_t t = 0; t < 256; ++t) {
        const std::int64_t end = (t + 1) * ring / 256;
        std::uint32_t state = 0;
        for (std::int64_t p = end - 16; p < end; ++p) state = state * 2 + bit(p < 0 ? p + ring : p);
        const std::int64_t lane = t / 8;
        const std::int64_t e = t % 8;
        const std::int64_t row = 2 * (lane % 4) + e % 2 + 8 * (e / 2 % 2);
        q[(16 * i + row) * n + 16 * j + lane / 4 + 8 * (e / 4)] = exl3_value(codebook, state);
      }
    }
  }
  return q;
}

inline std::vector<double> exl3_hadamard(const std::vector<double>& values) {
  std::vector<double> out(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (std::size_t j = 0; j < 128; ++j) {
      out[i] += values[i / 128 * 128 + j] * (std::popcount(i & j) % 2 == 0 ? 1 : -1);
    }
    out[i] /= std::sqrt(128.0);
  }
  return out;
}

// had(had(x * suh) Q) * svh + bias, for x[M][inputs], as [M][outputs]. An empty bias is none.
inline std::vector<double> exl3_linear(const std::vector<double>& x, std::size_t inputs, std::size_t outputs,
                                       const std::vector<double>& q, const std::vector<double>& suh,
                                       const std::vector<double>& svh, const std::vector<double>& bias = {}) {
  std::vector<double> out;
  for (std::size_t m = 0; m < x.size() / inputs; ++m) {
    std::vector<double> u(suh.size());
    for (std::size_t k = 0; k < inputs; ++k) u[k] = x[m * inputs + k] * suh[k];
    u = exl3_hadamard(u);
    std::vector<double> v(svh.size());
    for (std::size_t k = 0; k < u.size(); ++k) {
      for (std::size_t n = 0; n < v.size(); ++n) v[n] += u[k] * q[k * v.size() + n];
    }
    v = exl3_hadamard(v);
    for (std::size_t n = 0; n < outputs; ++n) out.push_back(v[n] * svh[n] + (bias.empty() ? 0 : bias[n]));
  }
  return out;
}

}  // namespace samebits::reference
