// Hopper's ex2.approx.ftz.f32, and a model of it that is exact once the result is narrowed to 16 bits. See
// docs/orders/numerics.md.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "core/portable.hpp"
#include "numerics/formats.hpp"

namespace samebits {
namespace exp2_model {

inline constexpr int kFractionBits = 23;
// Step 2 j is a mantissa of exactly j / 2048, and step 2 j + 1 is any between that and the next.
inline constexpr int kStepBits = 12;
inline constexpr int kSteps = 1 << kStepBits;

// Fractions are cut into kSteps equal spans, each of which meets at most one exact mantissa.
inline constexpr int kSpanBits = kFractionBits - kStepBits;

// One word, so that a vector of them is one gather.
struct Span {
  std::uint32_t bits;

  // From the span's start: where the even `step` begins, and how many of the span's fractions it has.
  static constexpr Span of(int step, int offset, int fractions) {
    return {static_cast<std::uint32_t>(step << 16 | offset << 2 | fractions)};
  }
  [[nodiscard]] int step_at(int offset) const {
    const int past = offset - static_cast<int>(bits >> 2 & 0x3FFF);
    return static_cast<int>(bits >> 16) + (past >> 31) + (past >= static_cast<int>(bits & 3) ? 1 : 0);
  }
};

// NOLINTNEXTLINE(bugprone-dynamic-static-initializers): it is defined as constexpr.
extern const std::array<Span, kSteps> kSpans;

}  // namespace exp2_model

// Only narrow<Bf16>() or narrow<F16>() of it is the same on a CPU and a GPU.
SAMEBITS_HD float hardware_exp2(float x) {
#ifdef __CUDA_ARCH__
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
#else
  using namespace exp2_model;
  constexpr std::int32_t kFractions = (1 << kFractionBits) - 1;
  // In integers and masks, so that loops over it are vectorised.
  const auto size = static_cast<std::int32_t>(bits_of(x) & 0x7FFFFFFF);
  const std::int32_t negative = static_cast<std::int32_t>(bits_of(x)) >> 31;
  const auto limit = static_cast<std::int32_t>(negative != 0 ? bits_of(126.0F) + 1 : bits_of(128.0F));
  const std::int32_t in_range = (size - limit) >> 31;
  const auto magnitude = static_cast<std::int32_t>(float_from_bits(size & in_range) * 0x1p23F);
  // The hardware negates a fraction by flipping its bits, unless it is zero.
  const std::int32_t fixed = (magnitude ^ negative) + ((magnitude & kFractions) == 0 ? -negative : 0);
  const std::int32_t fraction = fixed & kFractions;
  const int step = Span{kSpans[fraction >> kSpanBits].bits}.step_at(fraction & ((1 << kSpanBits) - 1));
  const std::uint32_t power = bits_of(1.0F) + (fixed - fraction) + (step << kSpanBits);
  const std::uint32_t beyond =
      size > static_cast<std::int32_t>(bits_of(INFINITY)) ? kNanF32 : bits_of(INFINITY) & ~negative;
  return float_from_bits((power & in_range) | (beyond & ~in_range));
#endif
}

}  // namespace samebits
