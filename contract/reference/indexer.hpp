// The indexer of sparse attention in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "reference/norm.hpp"

namespace samebits::reference {

// One head through the norm, with gain 1 + weight, and a rotation by `turns`: cosines, then sines.
inline std::vector<double> index_encode(const std::vector<double>& x, std::vector<double> weight,
                                        std::span<const double> turns, double epsilon) {
  for (double& value : weight) value += 1;
  const std::vector<double> normed = rms_norm(x, weight, x.size(), epsilon);
  std::vector<double> out = normed;
  const std::size_t half = turns.size() / 2;
  for (std::size_t i = 0; i < half; ++i) {
    out[i] = normed[i] * turns[i] - normed[half + i] * turns[half + i];
    out[half + i] = normed[half + i] * turns[i] + normed[i] * turns[half + i];
  }
  return out;
}

// q is [heads, key.size()].
inline double index_score(std::span<const double> q, std::span<const double> key) {
  double sum = 0;
  for (std::size_t first = 0; first < q.size(); first += key.size()) {
    sum += std::max(std::inner_product(key.begin(), key.end(), &q[first], 0.0), 0.0);
  }
  return sum / std::sqrt(static_cast<double>(key.size()));
}

// Ascending, and then -1. Ties go to the lower block.
inline std::vector<double> best_blocks(const std::vector<double>& scores, std::size_t count) {
  std::vector<std::size_t> blocks(scores.size());
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::stable_sort(blocks, [&](std::size_t a, std::size_t b) { return scores[a] > scores[b]; });
  blocks.resize(std::min(count, blocks.size()));
  std::ranges::sort(blocks);
  std::vector<double> list(blocks.begin(), blocks.end());
  list.resize(count, -1);
  return list;
}

}  // namespace samebits::reference
