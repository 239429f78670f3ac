// Quantizes a group of 128 activations that adjacent lanes hold in registers.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "ops/fp8/quantize_octet.cuh"
#include "ptx/settled.cuh"
#include "samebits/fp8.hpp"

namespace samebits {

inline constexpr int kGroupOctets = kFp8Block / kOctet;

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

// One of the `Lanes` lanes of a group. They take its octets in turn, so that every access covers whole
// sectors.
template <int Lanes, bool Vector>
class GroupLane {
 public:
  static constexpr int kOctets = kGroupOctets / Lanes;
  static constexpr int kStep = Lanes * kOctet;  // Columns from one octet of a lane to its next.

  // `column` is that of its first octet. Past the last row it stores nothing.
  __device__ __forceinline__ void place(const QuantizedRows& rows, unsigned row, unsigned column) {
    q_ = ptx::settled(rows.q.row<E4m3>(row) + column);
    scale_ = ptx::settled(rows.scale.row<float>(row) + column / kFp8Block);
    columns_left_ = row < rows.q.rows ? static_cast<int>(rows.q.columns - column) : 0;
    ue8m0_ = rows.ue8m0;
  }

  [[nodiscard]] __device__ __forceinline__ int columns_left() const { return columns_left_; }

  // For a whole warp. Columns past the row's end must hold zeros, unless the group is not finite anyway.
  __device__ __forceinline__ void quantize(const RawOctet (&raw)[kOctets], DType dtype) const {
    const float scale = fp8_scale(largest_in_group(largest_magnitude(raw, dtype)), ue8m0_);
    const float reciprocal = 1.0F / scale;
    if (threadIdx.x % Lanes == 0 && columns_left_ > 0) *scale_ = scale;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      store_quantized<Vector>(q_, i * kStep, columns_left_, widen(raw[i], dtype), scale, reciprocal);
    }
  }

 private:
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

  E4m3* q_;
  float* scale_;
  int columns_left_;
  bool ue8m0_;
};

}  // namespace samebits
