// Checks and twin of the head norms, RoPE and the cache write in one op.
#include "core/dispatch.hpp"
#include "ops/attention/cache_write_check.hpp"
#include "ops/attention/layout.hpp"
#include "ops/norm/check.hpp"
#include "ops/rope/check.hpp"
#include "ops/rope/kernels.hpp"
#include "ops/rows/rows.hpp"

namespace samebits {

// The twin's steps.
extern template Plan run(const RmsNorm&, const Launch&);
extern template Plan run(const Rope&, const Launch&);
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
