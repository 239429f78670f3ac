// The norm and the rotation of a head whose vectors lie in adjacent lanes.
#pragma once

#include "ops/attention/rope/order.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/norm/kernels/sums.cuh"
#include "ptx/hoisted.cuh"
#include "ptx/prefetch.cuh"

namespace samebits {

// For a whole warp. `per_column` is 1 / head_size: a power of two, so the product has the quotient's bits.
__device__ __forceinline__ RawVec8 normalized_head(const RawVec8& raw, DType dtype, const Vec8& weights,
                                                   int lanes, float per_column, float epsilon) {
  const Vec8 x = widen(raw, dtype);
  const float sum = tree_over_lanes(chain_of_squares(x), lanes);
  return narrowed(normalized(x, inverse_rms(sum * per_column, 1, epsilon), weights), dtype);
}

// What rotates a lane's vector. With `Vector`, the rotary size is a multiple of 16, so a vector lies on one
// side of each boundary, and its partner is another lane's vector.
template <bool Vector>
class Rotation {
 public:
  // Before the wait for prior kernels. `half` is of the rotary size, or zero for no rotation.
  __device__ __forceinline__ Rotation(const Matrix& table, int column, int half, int guess)
      : table_(table), column_(column), half_(half) {
    aim(guess);
    if (pair_of(column) < pairs_) ptx::prefetch_to_l2(row_ + column);
    ptx::hoisted(row_ + pair_of(column));
    ptx::hoisted(row_ + half_ + pair_of(column));
  }

  __device__ __forceinline__ void start_loads() {
    if constexpr (Vector) {
      cosines_ = widen(load_raw<true>(row_ + pair_of(column_), DType::f32, 0, pairs_ - pair_of(column_)),
                       DType::f32);
      sines_ =
          widen(load_raw<true>(row_ + half_ + pair_of(column_), DType::f32, 0, pairs_ - pair_of(column_)),
                DType::f32);
    } else {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        const int pair = pair_of(column_ + i);
        cosines_[i] = pair < pairs_ ? row_[pair] : 0;
        sines_[i] = pair < pairs_ ? row_[half_ + pair] : 0;
      }
    }
  }

  // After start_loads(), which served the guess.
  __device__ __forceinline__ void confirm(int position) {
    const bool is_past_table = position >= static_cast<int>(table_.rows);
    if (__builtin_expect(position != position_ || is_past_table, 0)) {
      aim(position);
      start_loads();
      if (is_past_table) cosines_ = filled_vec(float_from_bits(kNanF32));
    }
  }

  // For a whole warp.
  [[nodiscard]] __device__ __forceinline__ Vec8 apply(const RawVec8& raw, DType dtype) const {
    Vec8 x = widen(raw, dtype);
    Vec8 partner = widen(partner_of(raw), dtype);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const int column = Vector ? column_ : column_ + i;
      if (position_ < 0 || column >= 2 * half_) continue;
      // The high half's formula is the low half's with the sine negated.
      rotate_pair(x[i], partner[i], cosines_[i], column < half_ ? sines_[i] : -sines_[i]);
    }
    return x;
  }

 private:
  __device__ __forceinline__ void aim(int position) {
    position_ = position;
    row_ = table_.row<float>(position);
    pairs_ = static_cast<unsigned>(position) < static_cast<unsigned>(table_.rows) ? half_ : 0;
  }
  // At least half_ for a column that does not rotate.
  [[nodiscard]] __device__ __forceinline__ int pair_of(int column) const {
    return column < half_ ? column : column - half_;
  }
  [[nodiscard]] __device__ __forceinline__ int to_partner(int column) const {
    return column < half_ ? half_ : -half_;
  }

  [[nodiscard]] __device__ __forceinline__ RawVec8 partner_of(const RawVec8& raw) const {
    RawVec8 partner{};
    if constexpr (Vector) {
      const int lane = threadIdx.x + (to_partner(column_) >> 3);
#pragma unroll
      for (int i = 0; i < kVecSize / 2; ++i) partner.words[i] = __shfl_sync(kAllLanes, raw.words[i], lane);
    } else {
      __shared__ std::uint16_t values[kRowGridThreads * kVecSize];
      std::uint16_t* own = values + threadIdx.x * kVecSize;
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) own[i] = raw.words[i / 2] >> (i % 2 * 16);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        partner.words[i / 2] |= std::uint32_t{own[i + to_partner(column_ + i)]} << (i % 2 * 16);
      }
      __syncwarp();
    }
    return partner;
  }

  Matrix table_;
  int column_;
  int half_;
  int position_;
  const float* row_;
  int pairs_;  // Zero if the table has no such row.
  Vec8 cosines_;
  Vec8 sines_;
};

}  // namespace samebits
