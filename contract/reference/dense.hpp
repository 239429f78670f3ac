#pragma once

#include <cstddef>
#include <vector>

namespace samebits::reference {

// a[M][k] b[N][k]^T + bias[N], row-major. An empty bias is none.
inline std::vector<double> dense_gemm(const std::vector<double>& a, const std::vector<double>& b,
                                      std::size_t k, const std::vector<double>& bias = {}) {
  std::vector<double> out;
  for (std::size_t m = 0; m < a.size() / k; ++m) {
    for (std::size_t n = 0; n < b.size() / k; ++n) {
      double sum = bias.empty() ? 0 : bias[n];
      for (std::size_t i = 0; i < k; ++i) sum += a[m * k + i] * b[n * k + i];
      out.push_back(sum);
    }
  }
  return out;
}

}  // namespace samebits::reference
