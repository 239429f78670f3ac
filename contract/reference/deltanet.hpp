// The pieces of a gated delta net in float64.
#pragma once

#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "reference/norm.hpp"

namespace samebits::reference {

inline double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// One token's convolution before its SiLU. before(n) is the input row n tokens earlier; weight is [channels,
// 4].
template <class Before>
std::vector<double> causal_taps(const Before& before, const std::vector<double>& weight, int dilation) {
  std::vector<double> sums(weight.size() / 4);
  for (int tap = 0; tap < 4; ++tap) {
    const std::vector<double> x = before((3 - tap) * dilation);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight[i * 4 + tap] * x[i];
  }
  return sums;
}

inline std::vector<double> with_length(std::span<const double> x, double length) {
  const double factor = length / std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 1e-6));
  std::vector<double> result(x.begin(), x.end());
  for (double& value : result) value *= factor;
  return result;
}

inline double delta_decay(double a, double a_log, double dt_bias) {
  return std::exp(-std::exp(a_log) * std::log1p(std::exp(a + dt_bias)));
}

inline double channel_decay(double a, double a_log, double dt_bias, double least_log_decay) {
  return std::exp(least_log_decay * logistic(std::exp(a_log) * (a + dt_bias)));
}

// Takes a token into one value column of a head's matrix, and returns the column's output.
inline double delta_rule(std::span<double> column, const std::vector<double>& q, const std::vector<double>& k,
                         double v, const std::vector<double>& alphas, double beta) {
  for (std::size_t i = 0; i < column.size(); ++i) column[i] *= alphas[i];
  const double change = beta * (v - std::inner_product(k.begin(), k.end(), column.begin(), 0.0));
  for (std::size_t i = 0; i < column.size(); ++i) column[i] += k[i] * change;
  return std::inner_product(q.begin(), q.end(), column.begin(), 0.0);
}

inline double norm_gate(double z, bool silu) { return (silu ? z : 1) * logistic(z); }

inline std::vector<double> gated_norm(const std::vector<double>& x, std::span<const double> z,
                                      const std::vector<double>& weight, bool silu, double epsilon) {
  std::vector<double> result = rms_norm(x, weight, weight.size(), epsilon);
  for (std::size_t i = 0; i < result.size(); ++i) result[i] *= norm_gate(z[i], silu);
  return result;
}

}  // namespace samebits::reference
