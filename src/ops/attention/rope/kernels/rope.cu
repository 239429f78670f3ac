// The kernel of RoPE. A thread rotates a vector of a head's low half with its partner, or copies one vector
// of the columns that do not rotate.
#include "core/matrix.hpp"
#include "ops/attention/rope/op.hpp"
#include "ops/attention/rope/order.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/rows.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

struct Operands {
  HeadRows q;
  HeadRows k;
  HeadRows q_out;
  HeadRows k_out;
  Matrix table;
  const std::int32_t* positions;
  int q_heads;
  int heads;  // Of q and k together.
  int head_size;
  int half;  // Of the rotary size.

  [[nodiscard]] SAMEBITS_HD int rotating_items() const { return ceil_div(half, kVecSize); }
  [[nodiscard]] SAMEBITS_HD int items_per_head() const {
    return rotating_items() + ceil_div(head_size - 2 * half, kVecSize);
  }
};

Operands operands_of(const Rope& op) {
  return {.q = as_head_rows(op.q),
          .k = as_head_rows(op.k),
          .q_out = as_head_rows(op.q_out),
          .k_out = as_head_rows(op.k_out),
          .table = as_matrix(op.table),
          .positions = op.positions.as<std::int32_t>(),
          .q_heads = static_cast<int>(op.q.shape[1]),
          .heads = static_cast<int>(op.q.shape[1] + op.k.shape[1]),
          .head_size = static_cast<int>(op.q.shape[2]),
          .half = static_cast<int>(op.table.shape[1] / 2)};
}

template <bool Vector>
__device__ __forceinline__ void rotate_vecs(const Operands& op, const void* x, void* out, int column) {
  const int half = op.half;
  const int position = op.positions[blockIdx.x];
  const RawVec8 raw_low = load_raw<Vector>(x, op.q.dtype, column, half);
  const RawVec8 raw_high = load_raw<Vector>(x, op.q.dtype, half + column, 2 * half);
  const bool in_table = position >= 0 && position < op.table.rows;
  const std::byte* turns = op.table.row(position);
  const RawVec8 raw_cosine = load_raw<Vector>(turns, DType::f32, column, in_table ? half : 0);
  const RawVec8 raw_sine = load_raw<Vector>(turns, DType::f32, half + column, in_table ? 2 * half : 0);

  Vec8 low = widen(raw_low, op.q.dtype);
  Vec8 high = widen(raw_high, op.q.dtype);
  if (in_table) {
    const Vec8 cosine = widen(raw_cosine, DType::f32);
    const Vec8 sine = widen(raw_sine, DType::f32);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) rotate_pair(low[i], high[i], cosine[i], sine[i]);
  } else if (position >= 0) {
    low = high = filled_vec(float_from_bits(kNanF32));
  }
  store_vec<Vector>(out, op.q_out.dtype, column, half, low);
  store_vec<Vector>(out, op.q_out.dtype, half + column, 2 * half, high);
}

template <bool Vector>
__global__ void __launch_bounds__(kRowGridThreads) rotate_heads(Operands op) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  for_each_item(op.heads * op.items_per_head(), [&](int item) {
    const int head = item / op.items_per_head();
    const int part = item % op.items_per_head();
    const bool is_q = head < op.q_heads;
    const void* x = is_q ? op.q.row(blockIdx.x, head) : op.k.row(blockIdx.x, head - op.q_heads);
    void* out = is_q ? op.q_out.row(blockIdx.x, head) : op.k_out.row(blockIdx.x, head - op.q_heads);
    if (part < op.rotating_items()) return rotate_vecs<Vector>(op, x, out, part * kVecSize);
    const int column = 2 * op.half + (part - op.rotating_items()) * kVecSize;
    store_vec<Vector>(out, op.q_out.dtype, column, op.head_size,
                      widen(load_raw<Vector>(x, op.q.dtype, column, op.head_size), op.q.dtype));
  });
}

template <bool Vector>
void launch_rope(const Rope& op, const Launch& launch) {
  const Operands operands = operands_of(op);
  launch_kernel<rotate_heads<Vector>>(row_grid(op.q.shape[0], operands.heads * operands.items_per_head()),
                                      launch.stream, operands);
}

bool allows_vectors(const Rope& op) {
  const Operands o = operands_of(op);
  return whole_aligned_vecs(o.half, o.table) && whole_aligned_vecs(o.head_size, o.q, o.k, o.q_out, o.k_out);
}

}  // namespace

std::span<const Variant<Rope>> rope_kernels() {
  static constexpr Variant<Rope> kVariants[] = {
      {"vector", launch_rope<true>, allows_vectors},
      {"scalar", launch_rope<false>},
  };
  return kVariants;
}

}  // namespace samebits
