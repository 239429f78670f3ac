#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

namespace samebits::reference {

// One row's attention to its first `length` tokens. q and the result are [heads, head_size]; k and v are
// [tokens, kv_heads, head_size].
inline std::vector<double> attention(std::span<const double> q, std::span<const double> k,
                                     std::span<const double> v, std::size_t length, std::size_t kv_heads,
                                     std::size_t head_size, double scale) {
  const std::size_t heads = q.size() / head_size;
  std::vector<double> out(q.size());
  for (std::size_t head = 0; head < heads; ++head) {
    const auto at = [&](std::size_t token) {
      return (token * kv_heads + head * kv_heads / heads) * head_size;
    };
    std::vector<double> logits(length);
    for (std::size_t token = 0; token < length; ++token) {
      for (std::size_t i = 0; i < head_size; ++i)
        logits[token] += scale * q[head * head_size + i] * k[at(token) + i];
    }
    const double top = std::ranges::max(logits);
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit - top);
    for (std::size_t token = 0; token < length; ++token) {
      const double probability = std::exp(logits[token] - top) / sum;
      for (std::size_t i = 0; i < head_size; ++i) out[head * head_size + i] += probability * v[at(token) + i];
    }
  }
  return out;
}

}  // namespace samebits::reference
