// Checks and twins of RoPE, alone and in one op with the head norms and the cache write.
#include "ops/attention/rope/op.hpp"

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/attention/cache/op.hpp"
#include "ops/attention/layout.hpp"
#include "ops/attention/rope/order.hpp"
#include "ops/rowwise/norm/op.hpp"
#include "ops/rowwise/rows.hpp"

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

// `q` is [tokens, heads, head_size].
void check_positions_and_table(Checker& check, const TensorView& q, const TensorView& positions,
                               const TensorView& table) {
  check.tensor("positions", positions).dtype(DType::i32).shape({q.shape[0]}).packed();
  check.tensor("table", table).dtype(DType::f32).rank(2).matrix();
  check.require(table.shape[1] % 2 == 0 && table.shape[1] <= q.shape[2],
                "table must have an even width of at most the head size {}, not {}", q.shape[2],
                table.shape[1]);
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

// The twin's other steps.
extern template Plan run(const RmsNorm&, const Launch&);
extern template Plan run(const CacheWrite&, const Launch&);

template <>
struct OpTraits<RopeCacheWrite> {
  static Device check(const RopeCacheWrite& op) {
    constexpr std::int64_t kMaxHeads = 65536;
    Checker check(RopeCacheWrite::kName);
    attention::check_cache_write(check, {op.k, op.v, op.slots, op.k_cache, op.v_cache});
    check_head_rows(check, "k", op.k);
    attention::check_heads(check, "q", op.q, 3).dtype(op.k.dtype);
    check_head_rows(check, "q", op.q)
        .shape({op.k.shape[0], op.q.shape[1], op.k.shape[2]})
        .apart_from("k", op.k)
        .apart_from("v", op.v)
        .apart_from("k_cache", op.k_cache)
        .apart_from("v_cache", op.v_cache);
    check.require(op.q.shape[1] <= kMaxHeads, "q has {} heads, past the limit of {}", op.q.shape[1],
                  kMaxHeads);
    check_positions_and_table(check, op.q, op.positions, op.table);
    check_epsilon(check, op.epsilon);

    const auto only_read = [&](std::string_view name, const TensorView& view) {
      return check.tensor(name, view)
          .apart_from("q", op.q)
          .apart_from("k_cache", op.k_cache)
          .apart_from("v_cache", op.v_cache);
    };
    only_read("positions", op.positions);
    only_read("table", op.table);
    only_read("slots", op.slots);
    if (op.q_norm) only_read("q_norm", *op.q_norm).dtype(kFloatTypes).shape({op.q.shape[2]}).matrix();
    if (op.k_norm) only_read("k_norm", *op.k_norm).dtype(kFloatTypes).shape({op.q.shape[2]}).matrix();
    return check.device();
  }
  static bool is_empty(const RopeCacheWrite& op) { return op.slots.shape[0] == 0; }
  static void twin(const RopeCacheWrite& op) {
    const Tensor keys(op.k.dtype, op.k.shape);
    if (op.q_norm) run(RmsNorm{.x = op.q, .weight = *op.q_norm, .out = op.q, .epsilon = op.epsilon});
    if (op.k_norm) run(RmsNorm{.x = op.k, .weight = *op.k_norm, .out = keys, .epsilon = op.epsilon});
    run(Rope{.q = op.q,
             .k = op.k_norm ? keys.view() : op.k,
             .positions = op.positions,
             .table = op.table,
             .q_out = op.q,
             .k_out = keys});
    run(CacheWrite{.k = keys, .v = op.v, .slots = op.slots, .k_cache = op.k_cache, .v_cache = op.v_cache});
  }
  static auto kernels() { return rope_cache_write_kernels(); }
  static TuningKey key(const RopeCacheWrite& op) {
    return {RopeCacheWrite::kName,
            op.q.shape[0],
            {{{"heads", op.q.shape[1]}, {"kv_heads", op.k.shape[1]}, {"head_size", op.k.shape[2]}}}};
  }
};

SAMEBITS_DEFINE_OP(RopeCacheWrite);

}  // namespace samebits
