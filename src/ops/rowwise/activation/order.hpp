// The activations' arithmetic, shared by twins and kernels. See docs/orders/activation.md.
#pragma once

#include "core/portable.hpp"
#include "numerics/formats.hpp"
#include "numerics/gates.hpp"
#include "samebits/activation.hpp"

namespace samebits {

// Every kind is gate * sigmoid(logit) * up, so a kernel holds one exponential and one division for them all.
SAMEBITS_HD float activate(const Activation& activation, float gate, float up) {
  float logit = gate;
  if (activation.kind == Activation::Kind::clamped_swiglu) {
    // Comparisons keep a NaN, which fmin and fmax would drop.
    const float limit = activation.limit;
    gate = gate > limit ? limit : gate;
    up = (std::fabs(up) > limit ? std::copysign(limit, up) : up) + 1.0F;
    logit = activation.alpha * gate;
  } else if (activation.kind == Activation::Kind::gelu) {
    logit = elementary::gelu_logit(gate);
  } else if (activation.kind == Activation::Kind::gelu_tanh) {
    logit = elementary::gelu_tanh_logit(gate);
  } else if (activation.kind == Activation::Kind::limited_swiglu) {
    logit = gate = gate > activation.limit ? activation.limit : gate;
    up = std::fabs(up) > activation.limit ? std::copysign(activation.limit, up) : up;
  }
  return narrow<float>(elementary::gated(gate, logit) * up);
}

}  // namespace samebits
