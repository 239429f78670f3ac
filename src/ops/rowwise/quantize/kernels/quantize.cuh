// The steps of every quantizing kernel: on eight values, and on a group of 128 that adjacent lanes hold.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/quantize/order.hpp"
#include "ptx/hoisted.cuh"
#include "ptx/target.cuh"
#include "samebits/fp8.hpp"

namespace samebits {

// The largest magnitude_bits() among the values. 16-bit values are compared two at a time, before widening.
template <int Count>
__device__ __forceinline__ std::uint32_t largest_magnitude(const RawVec8 (&raw)[Count], DType dtype) {
  std::uint32_t largest = 0;
  if (dtype == DType::f32) {
#pragma unroll
    for (int i = 0; i < Count * kVecSize; ++i) {
      largest = max(largest, magnitude_bits(float_from_bits(raw[i / kVecSize].words[i % kVecSize])));
    }
    return largest;
  }
  constexpr int kWords = kVecSize / 2;
#pragma unroll
  for (int i = 0; i < Count * kWords; ++i) {
    largest = __vmaxu2(largest, raw[i / kWords].words[i % kWords] & 0x7FFF7FFF);
  }
  const auto bits = static_cast<std::uint16_t>(max(largest & 0xFFFF, largest >> 16));
  return bits_of(dtype == DType::bf16 ? widen(Bf16{bits}) : widen(F16{bits}));
}

// `low` in the low byte. CUDA's own conversion goes through float64 where a GPU lacks the instruction.
__device__ __forceinline__ std::uint16_t narrow_fp8_pair(float low, float high) {
#if SAMEBITS_HOPPER_CODE
  std::uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow<E4m3>(low).bits | narrow<E4m3>(high).bits << 8;
#endif
}

// Stores vec / scale as e4m3 in the columns before `width`. `Vector` needs rows aligned to 8 bytes.
template <bool Vector>
__device__ __forceinline__ void store_quantized(E4m3* row, int column, int width, const Vec8& vec,
                                                float scale, float reciprocal) {
  std::uint32_t pairs[kVecSize / 2];
#pragma unroll
  for (int i = 0; i < kVecSize; i += 2) {
    pairs[i / 2] = narrow_fp8_pair(corrected_quotient(vec[i], scale, reciprocal),
                                   corrected_quotient(vec[i + 1], scale, reciprocal));
  }
  if constexpr (Vector) {
    if (column < width) {
      *reinterpret_cast<uint2*>(row + column) = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (column + i < width) row[column + i] = {static_cast<std::uint8_t>(pairs[i / 2] >> (i % 2 * 8))};
    }
  }
}

inline constexpr int kGroupVecs = kFp8Block / kVecSize;

struct QuantizedRows {
  Matrix q;
  Matrix scale;
  bool ue8m0;

  template <class Op>
  static QuantizedRows of(const Op& op) {
    return {as_matrix(op.q), as_matrix(op.scale), op.ue8m0};
  }
  [[nodiscard]] bool allow_vectors() const { return q.rows_aligned(sizeof(uint2)); }
};

// One of the `Lanes` lanes of a group. They take its vectors in turn, so that every access covers whole
// sectors.
template <int Lanes, bool Vector>
class GroupLane {
 public:
  static constexpr int kVecs = kGroupVecs / Lanes;
  static constexpr int kStep = Lanes * kVecSize;  // Columns from one vector of a lane to its next.

  // `column` is that of its first vector. Past the last row it stores nothing.
  __device__ __forceinline__ void place(const QuantizedRows& rows, unsigned row, unsigned column) {
    q_ = ptx::hoisted(rows.q.row<E4m3>(row) + column);
    scale_ = ptx::hoisted(rows.scale.row<float>(row) + column / kFp8Block);
    columns_left_ = row < rows.q.rows ? static_cast<int>(rows.q.columns - column) : 0;
    ue8m0_ = rows.ue8m0;
  }

  [[nodiscard]] __device__ __forceinline__ int columns_left() const { return columns_left_; }

  // For a whole warp. Columns past the row's end must hold zeros, unless the group is not finite anyway.
  __device__ __forceinline__ void quantize(const RawVec8 (&raw)[kVecs], DType dtype) const {
    const float scale = fp8_scale(largest_in_group(largest_magnitude(raw, dtype)), ue8m0_);
    const float reciprocal = 1.0F / scale;
    if (threadIdx.x % Lanes == 0 && columns_left_ > 0) *scale_ = scale;
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      store_quantized<Vector>(q_, i * kStep, columns_left_, widen(raw[i], dtype), scale, reciprocal);
    }
  }

  static __device__ __forceinline__ std::uint32_t largest_in_group(std::uint32_t largest) {
    if constexpr (2 * Lanes == kWarpLanes) {
      // These two overlap, where four shuffles would each wait for the last.
      const bool upper = (threadIdx.x & Lanes) != 0;
      const std::uint32_t of_lower = __reduce_max_sync(kAllLanes, upper ? 0 : largest);
      const std::uint32_t of_upper = __reduce_max_sync(kAllLanes, upper ? largest : 0);
      return upper ? of_upper : of_lower;
    } else {
#pragma unroll
      for (int step = 1; step < Lanes; step *= 2)
        largest = max(largest, __shfl_xor_sync(kAllLanes, largest, step));
      return largest;
    }
  }

 private:
  E4m3* q_;
  float* scale_;
  int columns_left_;
  bool ue8m0_;
};

}  // namespace samebits
