// The activation of eight values, also in a form with no branch between them.
#pragma once

#include "ops/rowwise/activation/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits {

// The usual kind is asked for once, and not for each value.
__device__ __forceinline__ Vec8 activate(const Activation& activation, Vec8 gate, const Vec8& up) {
  const auto apply = [&](const Activation& known) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) gate[i] = activate(known, gate[i], up[i]);
  };
  activation.kind == Activation::Kind::swiglu ? apply({}) : apply(activation);
  return gate;
}

// The steps of the GPU's IEEE division where nothing can overflow or underflow. The compiler's own has a
// branch to the other cases after each quotient, so a thread's divisions cannot overlap. The signs are
// arranged so that -0 stays -0.
__device__ __forceinline__ float quotient_in_range(float x, float divisor) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(divisor));
  reciprocal = fmaf(reciprocal, fmaf(-divisor, reciprocal, 1.0F), reciprocal);
  const float estimate = x * reciprocal;
  return fmaf(fmaf(estimate, divisor, -x), -reciprocal, estimate);
}

// Whether every gate is zero, or from 2^-60 to 32 in magnitude. SiLU's divisor is then from 1 to 2^47.
__device__ __forceinline__ bool are_moderate(const Vec8& gate) {
  // Doubling drops the sign, and the step down sends zero to the top.
  const auto rank = [](float value) { return 2 * bits_of(value) - 1; };
  std::uint32_t least = rank(gate[0]);
  float most = fabsf(gate[0]);
#pragma unroll
  for (int i = 1; i < kVecSize; ++i) {
    least = min(least, rank(gate[i]));
    most = fmaxf(most, fabsf(gate[i]));  // It drops a NaN, which gives NaN either way.
  }
  return least >= rank(0x1p-60F) && most <= 32.0F;
}

// Out of line, so that the usual path is one short run of instructions.
inline __device__ __noinline__ Vec8 activate_apart(Activation activation, Vec8 gate, Vec8 up) {
  return activate(activation, gate, up);
}

// For moderate gates.
__device__ __forceinline__ Vec8 moderate_swiglu(Vec8 gate, const Vec8& up) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    gate[i] = quotient_in_range(gate[i], elementary::detail::logistic_denominator(gate[i])) * up[i];
  }
  return gate;
}

// As activate(), but a NaN has any pattern until it is narrowed.
__device__ __forceinline__ Vec8 activate_together(const Activation& activation, Vec8 gate, const Vec8& up) {
  if (__builtin_expect(activation.kind != Activation::Kind::swiglu || !are_moderate(gate), 0)) {
    return activate_apart(activation, gate, up);
  }
  return moderate_swiglu(gate, up);
}

// The same for a whole warp. After a call or a branch of some lanes, ptxas keeps nothing in uniform
// registers.
__device__ __forceinline__ Vec8 activate_in_warp(const Activation& activation, Vec8 gate, const Vec8& up) {
  if (activation.kind == Activation::Kind::swiglu && __all_sync(kAllLanes, are_moderate(gate)) != 0)
    return moderate_swiglu(gate, up);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) gate[i] = activate(activation, gate[i], up[i]);
  __syncwarp();
  return gate;
}

}  // namespace samebits
