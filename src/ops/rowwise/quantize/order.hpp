// The quantizers' arithmetic, for twins and kernels alike. See docs/orders/fp8-quantize.md.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.hpp"
#include "numerics/formats.hpp"

namespace samebits {

// As integers these order like |value|, with infinity and then NaN on top.
SAMEBITS_HD std::uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7FFFFFFF; }

// The scale of a group, from the largest of its magnitude_bits().
SAMEBITS_HD float fp8_scale(std::uint32_t largest, bool ue8m0) {
  constexpr std::uint32_t kExponent = 0x7F800000;
  constexpr std::uint32_t kMantissa = 0x007FFFFF;
  constexpr float kFloor = 1e-10F;
  if (largest >= kExponent) return float_from_bits(kNanF32);
  const float amax = float_from_bits(largest);
  const float scale = (amax > kFloor ? amax : kFloor) / kMaxE4m3;
  if (!ue8m0) return scale;
  return float_from_bits((bits_of(scale > kFloor ? scale : kFloor) + kMantissa) & kExponent);
}

// What kernels use for x / scale, given reciprocal = 1 / scale. It narrows to the same e4m3 byte for any
// scale from fp8_scale() and x of its group. The signs are arranged so that -0 stays -0.
SAMEBITS_HD float corrected_quotient(float x, float scale, float reciprocal) {
  const float estimate = x * reciprocal;
  const float excess = fmaf(estimate, scale, -x);
  return fmaf(excess, -reciprocal, estimate);
}

}  // namespace samebits
