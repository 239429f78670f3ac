// Elementary functions of gates and routers, under the rules of elementary.hpp.
#pragma once

#include <cmath>

#include "core/portable.hpp"
#include "numerics/elementary.hpp"
#include "numerics/formats.hpp"

namespace samebits::elementary {

// x * sigmoid(logit), in one division. With both equal, it is silu.
SAMEBITS_HD float gated(float x, float logit) { return x / detail::logistic_denominator(logit); }

// Its sigmoid is the normal distribution function. The polynomial minimises that sigmoid's absolute error,
// and keeps growing past the fitted range, so it needs no clamp.
SAMEBITS_HD float gelu_logit(float x) {
  return x * detail::horner(x * x, 0x1.988460p0F, 0x1.29a400p-4F, -0x1.116ac4p-14F, -0x1.cff256p-14F,
                            0x1.0a139ep-17F, -0x1.1c0d40p-22F, 0x1.e2cc62p-29F);
}

// 2 sqrt(2 / pi) (x + 0.044715 x^3), since (1 + tanh(y)) / 2 is sigmoid(2 y).
SAMEBITS_HD float gelu_tanh_logit(float x) { return x * detail::horner(x * x, 1.59576912F, 0.0713548163F); }

// ln(1 + e^x). The polynomial minimises the relative error of ln(1 + t) / t on [0, 1].
SAMEBITS_HD float softplus(float x) {
  const float t = exp(-std::fabs(x));
  const float ratio =
      detail::horner(t, 1.0F, -0x1.ffffd2p-2F, 0x1.554dd2p-2F, -0x1.ff2430p-3F, 0x1.934d5cp-3F,
                     -0x1.3a4a9ap-3F, 0x1.b4cac6p-4F, -0x1.d6f116p-5F, 0x1.496462p-6F, -0x1.afdf12p-9F);
  return narrow<float>(std::fma(t, ratio, x > 0 ? x : 0.0F));
}

}  // namespace samebits::elementary
