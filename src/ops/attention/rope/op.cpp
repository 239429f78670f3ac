// Checks and twin of RoPE.
#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/rope/check.hpp"
#include "ops/rope/kernels.hpp"
#include "ops/rope/order.hpp"
#include "ops/rows/rows.hpp"

namespace samebits {
namespace {

SAMEBITS_CPU_CLONES void rotate_head(const void* x, DType x_type, void* out, DType out_type,
                                     std::int64_t head_size, const Matrix& table, std::int64_t position) {
  const std::int64_t half = table.columns / 2;
  for (std::int64_t i = 0; i < half; ++i) {
    float low = load_float(x, x_type, i);
    float high = load_float(x, x_type, half + i);
    if (position >= table.rows) {
      low = high = float_from_bits(kNanF32);
    } else if (position >= 0) {
      rotate_pair(low, high, table.row<float>(position)[i], table.row<float>(position)[half + i]);
    }
    store_float(out, out_type, i, low);
    store_float(out, out_type, half + i, high);
  }
  for (std::int64_t i = table.columns; i < head_size; ++i) {
    store_float(out, out_type, i, load_float(x, x_type, i));
  }
}

void rotate_heads(const Rope& op, const TensorView& x_view, const TensorView& out_view) {
  if (x_view.elements() == 0) return;
  const HeadRows x = as_head_rows(x_view);
  const HeadRows out = as_head_rows(out_view);
  const Matrix table = as_matrix(op.table);
  const std::int64_t heads = x_view.shape[1];
  const std::int64_t head_size = x_view.shape[2];
  parallel_for(x_view.shape[0], rows_per_piece(heads * head_size), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t token = first; token < end; ++token) {
      for (std::int64_t head = 0; head < heads; ++head) {
        rotate_head(x.row(token, head), x.dtype, out.row(token, head), out.dtype, head_size, table,
                    op.positions.as<std::int32_t>()[token]);
      }
    }
  });
}

}  // namespace

template <>
struct OpTraits<Rope> {
  static Device check(const Rope& op) {
    Checker check(Rope::kName);
    check_head_rows(check, "q", op.q).rank(3);
    const std::int64_t tokens = op.q.shape[0];
    const std::int64_t head_size = op.q.shape[2];
    check_head_rows(check, "k", op.k).rank(3).dtype(op.q.dtype).shape({tokens, op.k.shape[1], head_size});
    check.require(head_size == 0 || op.q.shape[1] <= kMaxExtent / head_size - op.k.shape[1],
                  "q and k are past the limit of {} values for one token", kMaxExtent);
    check_positions_and_table(check, op.q, op.positions, op.table);

    const Argument q_out = check_head_rows(check, "q_out", op.q_out).shape(op.q.shape);
    const Argument k_out = check_head_rows(check, "k_out", op.k_out).shape(op.k.shape).dtype(op.q_out.dtype);
    if (!same_view(op.q_out, op.q)) q_out.apart_from("q", op.q);
    if (!same_view(op.k_out, op.k)) k_out.apart_from("k", op.k);
    q_out.apart_from("k", op.k).apart_from("k_out", op.k_out);
    k_out.apart_from("q", op.q);
    for (const Argument& out : {q_out, k_out}) {
      out.apart_from("positions", op.positions).apart_from("table", op.table);
    }
    return check.device();
  }
  static bool is_empty(const Rope& op) { return op.q.elements() == 0 && op.k.elements() == 0; }
  static void twin(const Rope& op) {
    rotate_heads(op, op.q, op.q_out);
    rotate_heads(op, op.k, op.k_out);
  }
  static auto kernels() { return rope_kernels(); }
};

SAMEBITS_DEFINE_OP(Rope);

}  // namespace samebits
