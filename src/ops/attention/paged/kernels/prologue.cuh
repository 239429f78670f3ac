// The head norms and RoPE of FusedAttention, for the block that needs those heads.
#pragma once

#include "ops/attention/layout.hpp"
#include "ops/attention/rope/kernels/rotation.cuh"
#include "ops/rowwise/norm/kernels/sums.cuh"

namespace samebits::attention {

// What is left out has null data.
struct Prologue {
  HeadRows k;
  HeadRows v;
  Matrix table;
  Matrix q_norm;
  Matrix k_norm;
  float epsilon = 0;

  [[nodiscard]] SAMEBITS_HD bool exists() const { return table.data != nullptr; }

  // Constants come from DRAM, while the heads have just been written.
  __device__ __forceinline__ void prefetch(const Matrix& norm, int position, int thread) const {
    const int column = thread * kVecSize;
    if (column < norm.columns) ptx::prefetch_to_l2(address_of(norm.data, norm.dtype, column));
    if (column < table.columns && position >= 0 && position < table.rows)
      ptx::prefetch_to_l2(table.row<float>(position) + column);
  }

  // For a whole warp, whose lanes hold whole heads. Values, which do not `rotate`, stay as they are.
  template <int HeadSize>
  [[nodiscard]] __device__ __forceinline__ uint4 finish(const std::byte* head, DType dtype, int column,
                                                        int width, const Matrix& norm, bool rotates,
                                                        int position) const {
    RawVec8 raw = load_raw<true>(head, dtype, column, width);
    const uint4 plain{raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
    Rotation<true> rotation(table, column, rotates ? static_cast<int>(table.columns / 2) : 0, position);
    rotation.start_loads();
    if (norm.data != nullptr) {
      const Vec8 weights = widen(load_raw<true>(norm.data, norm.dtype, column, HeadSize), norm.dtype);
      raw = normalized_head(raw, dtype, weights, HeadSize / kVecSize, 1.0F / HeadSize, epsilon);
    }
    rotation.confirm(position);
    raw = narrowed(rotation.apply(raw, dtype), dtype);
    return rotates ? uint4{raw.words[0], raw.words[1], raw.words[2], raw.words[3]} : plain;
  }
};

}  // namespace samebits::attention
