// The arithmetic of hyper-connections, for twins and kernels alike. See docs/orders/hyper-connections.md.
#pragma once

#include <cmath>

#include "core/portable.hpp"
#include "numerics/elementary.hpp"
#include "numerics/formats.hpp"
#include "samebits/hyper_connections.hpp"

namespace samebits::hyper {

inline constexpr int kStreams = kHyperStreams;
inline constexpr float kStreamShare = 1.0F / kStreams;

// Within it, nothing in a sigmoid overflows or underflows, so kernels need no second path.
inline constexpr float kLogitLimit = 80.0F;

SAMEBITS_HD float injected(float x, float weight, float y) { return narrow<float>(std::fma(weight, y, x)); }

SAMEBITS_HD float sum_of_streams(const float (&sums)[kStreams]) {
  return ((sums[0] + sums[1]) + sums[2]) + sums[3];
}

SAMEBITS_HD float low_of(float sum) { return elementary::silu(sum * kStreamShare); }

SAMEBITS_HD float injection_of(float sum) {
  return narrow<float>(2.0F * elementary::sigmoid(sum * kStreamShare));
}

// The sigmoid of a logit that is held within the limit.
SAMEBITS_HD float gate_of(float logit) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
  float held;
  asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(held) : "f"(logit), "f"(kLogitLimit));
  const elementary::detail::Power power = elementary::detail::power_of_e(-held);
  const float divisor = fmaf(power.factor, elementary::detail::two_to(power.exponent), 1.0F);
  // The steps of the GPU's IEEE reciprocal, without its branch to the cases that cannot arise here.
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(divisor));
  return fmaf(estimate, fmaf(-divisor, estimate, 1.0F), estimate);
#else
  return elementary::sigmoid(logit < -kLogitLimit ? -kLogitLimit : logit);
#endif
}

// One column of the output. A NaN has any pattern until it is narrowed.
SAMEBITS_HD float gated_mean(const float (&logits)[kStreams], const float (&normed)[kStreams]) {
  float sum = gate_of(logits[0]) * normed[0];
  for (int stream = 1; stream < kStreams; ++stream)
    sum = std::fma(gate_of(logits[stream]), normed[stream], sum);
  return sum * kStreamShare;
}

}  // namespace samebits::hyper
