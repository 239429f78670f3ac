// RoPE's arithmetic, for the twin and the kernels alike. See docs/orders/rope.md.
#pragma once

#include <cmath>

#include "core/portable.hpp"

namespace samebits {

SAMEBITS_HD void rotate_pair(float& low, float& high, float cosine, float sine) {
  const float rotated_low = fmaf(low, cosine, -(high * sine));
  high = fmaf(high, cosine, low * sine);
  low = rotated_low;
}

}  // namespace samebits
