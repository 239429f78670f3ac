// Arithmetic that the twin and the kernels share. See docs/orders/moe.md.
#pragma once

#include "numerics/elementary.hpp"
#include "numerics/formats.hpp"
#include "ops/moe/call.hpp"

namespace samebits::moe {

// Apart from shared_weight(), so that a kernel can load it early.
SAMEBITS_HD float shared_gate_of(const Call& call, int token) {
  return call.shared_gate.data == nullptr
             ? 0.0F
             : load_float(call.shared_gate.row(token), call.shared_gate.dtype, 0);
}

SAMEBITS_HD float shared_weight(const Call& call, float gate) {
  return call.shared_gate.data == nullptr ? 1.0F : elementary::sigmoid(gate);
}

}  // namespace samebits::moe
