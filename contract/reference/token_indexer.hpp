// The token indexer in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

namespace samebits::reference {

// Before the weight and the bias.
inline std::vector<double> standardized(std::span<const double> x, double epsilon) {
  const auto size = static_cast<double>(x.size());
  const double mean = std::accumulate(x.begin(), x.end(), 0.0) / size;
  double variance = 0;
  for (const double value : x) variance += (value - mean) * (value - mean) / size;
  std::vector<double> out(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) out[i] = (x[i] - mean) / std::sqrt(variance + epsilon);
  return out;
}

// q is [heads, the size of the key].
inline double token_score(std::span<const double> q, std::span<const double> weights,
                          std::span<const double> key) {
  double score = 0;
  for (std::size_t head = 0; head < weights.size(); ++head)
    score +=
        weights[head] * std::max(std::inner_product(key.begin(), key.end(), &q[head * key.size()], 0.0), 0.0);
  return score;
}

}  // namespace samebits::reference
