#pragma once

#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "bench/cases.hpp"

namespace samebits::bench {

inline constexpr std::int64_t kSlots = 8;

// Each token walks over the experts with a random start and odd stride, so no id repeats within a token,
// nor between its copies.
inline std::vector<std::int32_t> routes_of(std::int64_t tokens, std::int64_t experts, int copies) {
  std::mt19937 random(0);
  std::vector<std::int32_t> ids(copies * tokens * kSlots);
  for (std::int64_t token = 0; token < tokens; ++token) {
    const std::int64_t start = random() % experts;
    const std::int64_t stride = random() % experts | 1;
    for (std::int64_t i = 0; i < copies * kSlots; ++i)
      ids[(i / kSlots * tokens + token) * kSlots + i % kSlots] =
          static_cast<std::int32_t>((start + i * stride) % experts);
  }
  return ids;
}

// How many experts such routes meet, in the mean.
inline double experts_used(std::int64_t tokens, std::int64_t experts) {
  return experts * (1 - std::pow(1 - 1.0 * kSlots / experts, tokens));
}

// Each launch of `first` has routes of its own.
template <class Op>
Problem rerouted(Pools& pools, const Rotation& rotation, const Work& work, const Op& first,
                 std::int64_t experts) {
  const std::int64_t tokens = first.tokens.x.shape[0];
  const TensorView ids =
      pools.indices(routes_of(tokens, experts, rotation.copies)).reshape({rotation.copies * tokens, kSlots});
  return make_problem(pools, rotation, work, {{first.tokens.out}}, [=](int copy) {
    Op op = first;
    op.tokens.ids = ids.slice(0, copy * tokens, tokens);
    return op;
  });
}

}  // namespace samebits::bench
