// The steps that a thread applies to eight adjacent channels. Sixteen adjacent lanes hold a head.
#pragma once

#include <climits>

#include "ops/deltanet/op.hpp"
#include "ops/rowwise/activation/kernels/activate.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/registers.cuh"

namespace samebits::deltanet {

static_assert(kChainTerms == kVecSize, "a lane's vector is one chain");

__device__ __forceinline__ float filler(Kind kind) {
  return kind == Kind::padding ? 0.0F : float_from_bits(kNanF32);
}

// One value. Making it only starts its load, and a null row reads as zero.
struct RawValue {
  RawValue() = default;
  __device__ __forceinline__ RawValue(const void* row, DType dtype, int index) {
    if (row != nullptr && dtype == DType::f32) bits = static_cast<const std::uint32_t*>(row)[index];
    if (row != nullptr && dtype != DType::f32) bits = static_cast<const std::uint16_t*>(row)[index];
  }
  [[nodiscard]] __device__ __forceinline__ float as(DType dtype) const {
    return widen(RawVec8{{bits}}, dtype)[0];
  }

  std::uint32_t bits = 0;
};

// A token's, for one value head. Making them only starts their loads.
class RawGates {
 public:
  __device__ __forceinline__ RawGates(const NetCall& call, const Request& request, int position, int head)
      : a_(call.a.at(request, position), call.a.rows.dtype, head),
        b_(call.b.at(request, position), call.b.rows.dtype, head),
        a_log_(call.a_log.data, call.a_log.dtype, head),
        dt_bias_(call.dt_bias.data, call.dt_bias.dtype, head) {}

  [[nodiscard]] __device__ __forceinline__ float alpha(const NetCall& call) const {
    return decay(a_.as(call.a.rows.dtype), a_log_.as(call.a_log.dtype), dt_bias_.as(call.dt_bias.dtype));
  }
  [[nodiscard]] __device__ __forceinline__ float beta(const NetCall& call) const {
    return elementary::sigmoid(b_.as(call.b.rows.dtype));
  }

 private:
  RawValue a_;
  RawValue b_;
  RawValue a_log_;
  RawValue dt_bias_;
};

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
    const int first = position - (kConvTaps - 1) * step;
    // Most of a prompt needs no look at the rings.
    if (Tokens >= kConvTaps && first >= request.first && position + (Tokens - 1) * step < request.end()) {
#pragma unroll
      for (int i = 0; i < kInputs; ++i)
        inputs_[i] = load_raw<true>(x.rows.row(request.row_of(first) + i * step), x_dtype_, column, INT_MAX);
      return;
    }
    // As Inputs::at(), but what the rows share is worked out once, and nothing branches.
    const std::byte* ring = ptx::computed_once_global(x.rings.row(request.slot, 0));
    const std::byte* rows = ptx::computed_once_global(x.rows.row(request.first_row));
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const int own = first + i * step;
      const bool is_new = own >= request.first;
      const unsigned index = is_new ? own - request.first : x.ring_size.remainder(max(own, 0));
      const std::byte* row =
          (is_new ? rows : ring) + index * (is_new ? x.rows.row_bytes : x.rings.head_bytes);
      __builtin_assume(__isGlobal(row));
      const bool exists = static_cast<unsigned>(own) < static_cast<unsigned>(request.end());
      inputs_[i] = load_raw<true>(row, x_dtype_, column, exists ? INT_MAX : 0);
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
