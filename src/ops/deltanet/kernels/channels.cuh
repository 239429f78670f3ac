// The steps that a thread applies to eight adjacent channels. Sixteen adjacent lanes hold a head.
#pragma once

#include <climits>

#include "ops/deltanet/op.hpp"
#include "ops/rowwise/activation/kernels/activate.cuh"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::deltanet {

static_assert(kChainTerms == kVecSize, "a lane's vector is one chain");

__device__ __forceinline__ float filler(Kind kind) {
  return kind == Kind::padding ? 0.0F : float_from_bits(kNanF32);
}

// A null row reads as zeros.
__device__ __forceinline__ RawVec8 load_vec(const void* row, DType dtype, int column) {
  return load_raw<true>(row, dtype, column, row == nullptr ? 0 : INT_MAX);
}

// For a whole warp.
__device__ __forceinline__ float sum_of_products(const Vec8& x, const Vec8& y) {
  float sum = x[0] * y[0];
#pragma unroll
  for (int i = 1; i < kVecSize; ++i) sum = fmaf(x[i], y[i], sum);
#pragma unroll
  for (int half = kChains / 2; half > 0; half /= 2) sum += __shfl_xor_sync(kAllLanes, sum, half);
  return sum;
}

__device__ __forceinline__ float sum_of_squares(const Vec8& x) { return sum_of_products(x, x); }

// Out of line, so that the usual path is one short run of instructions.
inline __device__ __noinline__ Vec8 gates_apart(NormGate gate, Vec8 z) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) z[i] = elementary::gated(gate_numerator(gate, z[i]), z[i]);
  return z;
}

// A NaN has any pattern until it is narrowed.
__device__ __forceinline__ Vec8 gates_of(NormGate gate, Vec8 z) {
  if (__builtin_expect(!are_moderate(z), 0)) return gates_apart(gate, z);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    z[i] = quotient_in_range(gate_numerator(gate, z[i]), elementary::detail::logistic_denominator(z[i]));
  }
  return z;
}

// The convolution of `Tokens` tokens, `step` positions apart. Making one only starts its loads.
template <int Tokens>
class ConvWindow {
 public:
  __device__ __forceinline__ ConvWindow(const Inputs& x, const Matrix& weight, const Request& request,
                                        int position, int step, int column)
      : x_dtype_(x.rows.dtype), weight_dtype_(weight.dtype) {
#pragma unroll
    for (int i = 0; i < kConvTaps; ++i) {
      weights_[i] = load_raw<true>(weight.data, weight_dtype_, column * kConvTaps + i * kVecSize, INT_MAX);
    }
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      inputs_[i] = load_vec(x.at(request, position + (i - (kConvTaps - 1)) * step), x_dtype_, column);
    }
  }

  __device__ __forceinline__ void convolve(Vec8 (&results)[Tokens]) const {
    Vec8 weights[kConvTaps];
    Vec8 x[kInputs];
#pragma unroll
    for (int i = 0; i < kConvTaps; ++i) weights[i] = widen(weights_[i], weight_dtype_);
#pragma unroll
    for (int i = 0; i < kInputs; ++i) x[i] = widen(inputs_[i], x_dtype_);
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        results[t][i] = tap_sum(&weights[i / 2].values[i % 2 * kConvTaps], x[t][i], x[t + 1][i], x[t + 2][i],
                                x[t + 3][i]);
      }
    }
#pragma unroll
    for (int t = 0; t < Tokens; ++t) results[t] = gates_of(NormGate::silu, results[t]);
  }

 private:
  static constexpr int kInputs = Tokens + kConvTaps - 1;

  RawVec8 weights_[kConvTaps];
  RawVec8 inputs_[kInputs];
  DType x_dtype_;
  DType weight_dtype_;
};

}  // namespace samebits::deltanet
