#pragma once

#include "ops/rowwise/norm/kernels/sums.cuh"
#include "ptx/hoisted.cuh"
#include "ptx/prefetch.cuh"

namespace samebits {

// One thread's vector of one row, through the steps of the norm. `Eager` spends registers on latency: it has
// its addresses ready before the wait, and loads the weight together with x.
template <bool Vector, bool Eager = false>
class NormFragment {
 public:
  __device__ __forceinline__ void place(const NormOperands& op, unsigned row, int column) {
    const auto address_in = [&](const HeadRows& rows) {
      std::byte* address =
          rows.row(row / op.heads, row % op.heads) + (column << (rows.dtype == DType::f32 ? 2 : 1));
      return Eager ? ptx::hoisted(address) : address;
    };
    x_ = address_in(op.x);
    delta_ = address_in(op.delta);
    weight_ = address_in(op.weight);
    out_ = address_in(op.out);
    columns_left_ = row < op.rows ? op.width - column : 0;
  }

  // Weights come from DRAM, while x has usually just been written and is still in L2.
  __device__ __forceinline__ void prefetch_weight() const {
    if (columns_left_ > 0) ptx::prefetch_to_l2(weight_);
  }

  __device__ __forceinline__ void start_loads(const NormOperands& op) {
    raw_x_ = load_raw<Vector>(x_, op.x.dtype, 0, columns_left_);
    raw_delta_ = load_raw<Vector>(delta_, op.delta.dtype, 0, op.delta.data != nullptr ? columns_left_ : 0);
    if (Eager) {
      load_weight(op);
      __syncwarp();  // Or ptxas holds that load back, to reuse the delta's registers.
    }
  }

  // Adds the delta, and returns the chain's sum of squares.
  __device__ __forceinline__ float add_and_sum(const NormOperands& op) {
    values_ = widen(raw_x_, op.x.dtype);
    if (op.delta.data != nullptr) {
      const Vec8 delta = widen(raw_delta_, op.delta.dtype);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) values_[i] += delta[i];
    }
    if (!Eager) load_weight(op);
    return chain_of_squares(values_);
  }

  // What the sum does not need, for while it is on its way.
  __device__ __forceinline__ void store_residual(const NormOperands& op) {
    if (op.delta.data != nullptr) store_vec<Vector>(x_, DType::f32, 0, columns_left_, values_);
    if (Eager) weights_ = widen(raw_weight_, op.weight.dtype);
  }

  [[nodiscard]] __device__ __forceinline__ Vec8 result(const NormOperands& op, float inverse) const {
    return normalized(values_, inverse, Eager ? weights_ : widen(raw_weight_, op.weight.dtype));
  }

  __device__ __forceinline__ void store(const Vec8& result, DType dtype) const {
    store_vec<Vector>(out_, dtype, 0, columns_left_, result);
  }

 private:
  __device__ __forceinline__ void load_weight(const NormOperands& op) {
    raw_weight_ = load_raw<Vector>(weight_, op.weight.dtype, 0, columns_left_);
  }

  std::byte* x_;  // These four point at the thread's own column.
  const std::byte* delta_;
  const std::byte* weight_;
  std::byte* out_;
  int columns_left_;  // Zero past the last row.
  RawVec8 raw_x_;
  RawVec8 raw_delta_;
  RawVec8 raw_weight_;
  Vec8 values_;
  Vec8 weights_;
};

}  // namespace samebits
