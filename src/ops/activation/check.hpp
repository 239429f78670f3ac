#pragma once

#include <cmath>

#include "core/check.hpp"
#include "samebits/activation.hpp"

namespace samebits {

inline void check_activation(const Checker& check, const Activation& activation) {
  check.require(activation.kind <= Activation::Kind::gelu_tanh, "there is no activation {}",
                static_cast<int>(activation.kind));
  check.require(std::isfinite(activation.alpha) && activation.limit > 0,
                "the activation's alpha must be finite and its limit positive, not {} and {}",
                activation.alpha, activation.limit);
}

}  // namespace samebits
