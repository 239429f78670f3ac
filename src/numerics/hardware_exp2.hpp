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

// NOLINTBEGIN(bugprone-dynamic-static-initializers): they are defined as constexpr.
// The first fraction of each step, and two that no fraction reaches.
extern const std::array<std::int32_t, kSteps + 2> kFirstFractions;
// The step at the start of each of kSteps equal spans of fractions. At most two more begin within one.
extern const std::array<std::int32_t, kSteps> kFirstSteps;
// NOLINTEND(bugprone-dynamic-static-initializers)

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
  const bool in_range = x >= -126.0F && x < 128.0F;
  const auto magnitude = static_cast<std::int32_t>((in_range ? std::fabs(x) : 0.0F) * 0x1p23F);
  // The hardware negates a fraction by flipping its bits.
  const std::int32_t fixed = x >= 0 ? magnitude : (magnitude & kFractions) == 0 ? -magnitude : ~magnitude;
  const std::int32_t fraction = fixed & kFractions;
  const std::int32_t first = kFirstSteps[fraction >> (kFractionBits - kStepBits)];
  const std::int32_t step = first + (fraction >= kFirstFractions[first + 1] ? 1 : 0) +
                            (fraction >= kFirstFractions[first + 2] ? 1 : 0);
  const float power =
      float_from_bits(bits_of(1.0F) + (fixed - fraction) + (step << (kFractionBits - kStepBits)));
  return in_range ? power : x < 0 ? 0.0F : x * INFINITY;
#endif
}

}  // namespace samebits
