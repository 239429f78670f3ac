#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace samebits::reference {

// Of the first `length` scores: the indices of the k largest, ascending, and then -1.
inline std::vector<int> top_k(const std::vector<double>& scores, std::int64_t length, std::int64_t k) {
  std::vector<int> indices(std::clamp<std::int64_t>(length, 0, std::ssize(scores)));
  std::iota(indices.begin(), indices.end(), 0);
  std::stable_sort(indices.begin(), indices.end(), [&](int a, int b) {
    return scores[a] > scores[b] || (std::isnan(scores[a]) && !std::isnan(scores[b]));
  });
  indices.resize(std::min(k, std::ssize(indices)));
  std::sort(indices.begin(), indices.end());
  indices.resize(k, -1);
  return indices;
}

}  // namespace samebits::reference
