// The activations' arithmetic, shared by twins and kernels. See docs/orders/activation.md.
#pragma once

#include "core/portable.hpp"
#include "numerics/elementary.hpp"
#include "samebits/activation.hpp"

namespace samebits {

SAMEBITS_HD float activate(const Activation& /*activation*/, float gate, float up) {
  return elementary::silu(gate) * up;
}

}  // namespace samebits
