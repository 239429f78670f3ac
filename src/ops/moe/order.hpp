// Arithmetic that the twin and the kernels share. See docs/orders/moe.md.
#pragma once

#include "numerics/elementary.hpp"
#include "numerics/formats.hpp"
#include "ops/moe/call.hpp"

namespace samebits::moe {

SAMEBITS_HD float shared_weight(const Call& call, int token) {
  if (call.shared_gate.data == nullptr) return 1.0F;
  return elementary::sigmoid(load_float(call.shared_gate.row(token), call.shared_gate.dtype, 0));
}

}  // namespace samebits::moe
