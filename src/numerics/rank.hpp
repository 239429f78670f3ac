// The order in which the router and top-k select.
#pragma once

#include <cstdint>

#include "numerics/formats.hpp"

namespace samebits {

// Orders like the value that it stands for, with both zeros equal and NaN above infinity. No value has rank
// 0.
using Rank = std::uint32_t;

inline constexpr Rank kRankOfZero = 0x80000000;

SAMEBITS_HD Rank rank_of(float value) {
  // Adding zero turns -0 into +0. On a GPU it also gives every NaN the one pattern.
#ifdef __CUDA_ARCH__
  const std::uint32_t bits = bits_of(__fadd_rn(value, 0.0F));
#else
  const std::uint32_t bits = bits_of(narrow<float>(value + 0.0F));
#endif
  return bits ^ (static_cast<std::uint32_t>(static_cast<std::int32_t>(bits) >> 31) | kRankOfZero);
}

SAMEBITS_HD float value_of(Rank rank) {
  return float_from_bits(rank >= kRankOfZero ? rank - kRankOfZero : ~rank);
}

}  // namespace samebits
