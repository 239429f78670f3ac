#pragma once

#include "ops/activation/order.hpp"
#include "ops/rows/octet.cuh"

namespace samebits {

// The usual kind is asked for once, and not for each value.
__device__ __forceinline__ Octet activate(const Activation& activation, Octet gate, const Octet& up) {
  const auto apply = [&](const Activation& known) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) gate[i] = activate(known, gate[i], up[i]);
  };
  activation.kind == Activation::Kind::swiglu ? apply({}) : apply(activation);
  return gate;
}

}  // namespace samebits
