// The n-gram hash in integers, and its gate in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "samebits/ngram.hpp"

namespace samebits::reference {

// One context's row for each head.
inline std::vector<std::int64_t> ngram_rows(const NgramScheme& scheme, std::vector<std::int64_t> context) {
  std::vector<std::int64_t> rows;
  if (context[0] < 0) rows.assign(scheme.sizes.size(), -1);
  const auto ends = [&](std::int64_t token) { return token < 0 || token == scheme.eos_token; };
  std::fill(std::find_if(context.begin() + 1, context.end(), ends), context.end(), scheme.eos_token);
  for (std::size_t head = rows.size(); head < scheme.sizes.size(); ++head) {
    const std::size_t length = 2 + head * (context.size() - 1) / scheme.sizes.size();
    std::int64_t hash = 0;
    for (std::size_t i = 0; i < length; ++i) {
      hash ^= static_cast<std::int64_t>(static_cast<std::uint64_t>(context[i]) * scheme.multipliers[i]);
    }
    const std::int64_t size = scheme.sizes[head];
    rows.push_back(scheme.offsets[head] + (hash % size + size) % size);
  }
  return rows;
}

// From the normed keys and streams, both [rows, streams, width], one number for each row and stream.
inline std::vector<double> ngram_agreement(const std::vector<double>& key, const std::vector<double>& query,
                                           std::size_t width) {
  std::vector<double> agreement(key.size() / width);
  for (std::size_t i = 0; i < key.size(); ++i) agreement[i / width] += key[i] * query[i] / std::sqrt(width);
  return agreement;
}

// U, [rows, streams, width], from value [rows, width].
inline std::vector<double> ngram_gated(const std::vector<double>& agreement, const std::vector<double>& value,
                                       std::size_t width) {
  const std::size_t streams = agreement.size() * width / value.size();
  std::vector<double> gated;
  for (std::size_t i = 0; i < agreement.size(); ++i) {
    const double a = agreement[i];
    const double logit = a == 0 ? 0 : a / std::abs(a) * std::sqrt(std::max(std::abs(a), 1e-6));
    for (std::size_t j = 0; j < width; ++j)
      gated.push_back(value[i / streams * width + j] / (1 + std::exp(-logit)));
  }
  return gated;
}

}  // namespace samebits::reference
