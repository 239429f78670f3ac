// Rows that are hard to select from, for the contract and the tests.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "harness/tensors.hpp"
#include "numerics/formats.hpp"

namespace samebits::contract {

inline constexpr int kScoreKinds = 11;

inline float hard_score(std::int64_t kind, std::int64_t index, std::uint64_t bits) {
  const auto rectified = [bits](int term) {
    return std::max(static_cast<float>(bits >> 16 * term & 0xFFFF) * 0x1p-14F - 2, 0.0F);
  };
  const float unit = static_cast<float>(bits >> 40) * 0x1p-24F;
  const std::array non_finite{kNan, -kNan, kInfinity, -kInfinity};
  switch (kind % kScoreKinds) {
    case 0:
      return rectified(0) + rectified(1) + rectified(2) + rectified(3);
    case 1:  // The k-th is a zero of either sign.
      return bits % 512 == 0 ? unit : (bits % 3 == 0 ? 0.0F : -0.0F);
    case 2:
      return 1 + unit * 0.002F;
    case 3:
      return 0.75F;
    case 4:
      return bits % 256 < non_finite.size() ? non_finite.at(bits % 256) : unit - 0.5F;
    case 5:
      return non_finite.at(bits % non_finite.size());
    case 6:
      return bits % 1024 == 0 ? -unit : -kInfinity;
    case 7:  // The best lie at the end, and far above the start.
      return static_cast<float>(index);
    case 8:  // A few lie far above the k-th.
      return index % 29 == 0 && index < 4096 ? 1000 + unit : unit;
    case 9:  // Ties that are spread over the whole row.
      return -static_cast<float>(bits % 300);
    default:
      return float_from_bits(static_cast<std::uint32_t>(bits));
  }
}

// Fills one packed row. What lies past its length would win if it counted.
inline void fill_hard_scores(const TensorView& row, std::int64_t kind, std::int64_t length,
                             std::uint64_t seed) {
  const std::int64_t width = row.elements();
  for (std::int64_t i = 0; i < width; ++i) {
    const float score = i < length ? hard_score(kind, i, random_bits(seed, i)) : kNan;
    if (row.dtype == DType::f32) {
      row.as<float>()[i] = score;  // With a NaN's sign and payload.
    } else {
      set_value(row, i, score);
    }
  }
}

}  // namespace samebits::contract
