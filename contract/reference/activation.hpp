// The gated activations in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <vector>

#include "samebits/activation.hpp"

namespace samebits::reference {

inline double activate(const Activation& activation, double gate, double up) {
  using enum Activation::Kind;
  if (activation.kind == clamped_swiglu) {
    const double limit = activation.limit;
    gate = std::min(gate, limit);
    return gate / (1 + std::exp(-activation.alpha * gate)) * (std::clamp(up, -limit, limit) + 1);
  }
  if (activation.kind == limited_swiglu) {
    gate = std::min<double>(gate, activation.limit);
    up = std::clamp<double>(up, -activation.limit, activation.limit);
  }
  if (activation.kind == gelu) return gate / 2 * std::erfc(-gate / std::numbers::sqrt2) * up;
  if (activation.kind == gelu_tanh) {
    const double inner = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate);
    return gate / 2 * (1 + std::tanh(inner)) * up;
  }
  return gate / (1 + std::exp(-gate)) * up;
}

inline std::vector<double> activate(const Activation& activation, const std::vector<double>& gate,
                                    std::vector<double> up) {
  for (std::size_t i = 0; i < up.size(); ++i) up[i] = activate(activation, gate[i], up[i]);
  return up;
}

// How far the f32 order may be from activate(). See docs/orders/activation.md.
inline double activation_bound(const Activation& activation, double gate, double up) {
  using enum Activation::Kind;
  constexpr double kRoundoff = 0x1p-24;
  if (activation.kind == gelu || activation.kind == gelu_tanh) return 6 * kRoundoff * std::abs(gate * up);
  // Three roundoffs for e^-x, and one each for the sum, the quotient and the product. The clamped form also
  // rounds up + 1, and the exponential's argument.
  const double extra = activation.kind != clamped_swiglu
                           ? 0
                           : 1 + std::max(0.0, -activation.alpha * std::min<double>(gate, activation.limit));
  return (6 + extra) * kRoundoff * std::abs(activate(activation, gate, up));
}

}  // namespace samebits::reference
