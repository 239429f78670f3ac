// The steps of hyper-connections in float64, beside rms_norm() and dense_gemm(). Streams are [rows, 4,
// width].
#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

namespace samebits::reference {

// With no injection, every stream becomes y.
inline std::vector<double> hyper_inject(std::vector<double> streams, const std::vector<double>& y,
                                        const std::vector<double>& injection, std::size_t width) {
  for (std::size_t i = 0; i < streams.size(); ++i) {
    const double value = y[i / (4 * width) * width + i % width];
    streams[i] = injection.empty() ? value : streams[i] + injection[i / width] * value;
  }
  return streams;
}

inline std::vector<double> hyper_low(std::vector<double> sums) {
  for (double& sum : sums) sum = sum / 4 / (1 + std::exp(-sum / 4));
  return sums;
}

inline std::vector<double> hyper_injection(std::vector<double> sums) {
  for (double& sum : sums) sum = 2 / (1 + std::exp(-sum / 4));
  return sums;
}

inline std::vector<double> hyper_mean(const std::vector<double>& logits, const std::vector<double>& normed,
                                      std::size_t width) {
  std::vector<double> out(normed.size() / 4);
  for (std::size_t i = 0; i < normed.size(); ++i) {
    out[i / (4 * width) * width + i % width] += normed[i] / (1 + std::exp(-logits[i])) / 4;
  }
  return out;
}

}  // namespace samebits::reference
