// The checks and dispatch of MoeCombine.

#include "ops/moe/combine/op.hpp"

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/moe/call.hpp"

namespace samebits {

moe::Call moe::call_of(const MoeCombine& op) {
  return call_of({.x = op.out,  // Only its rows are counted.
                  .ids = op.rows,
                  .weights = op.weights,
                  .out = op.out,
                  .shared = op.shared,
                  .shared_gate = op.shared_gate,
                  .capacity = kMaxCapacity},
                 {.experts = op.routes.shape[0]});
}

template <>
struct OpTraits<MoeCombine> {
  static Device check(const MoeCombine& op) {
    constexpr std::int64_t kMaxWidth = 1 << 20;
    constexpr std::int64_t kMaxSlots = kMaxExpertsPerToken * moe::kMaxPieces;
    OverlapChecker check(MoeCombine::kName);
    const Argument routes = check.read("routes", op.routes).dtype(DType::f32).rank(2).matrix();
    const std::int64_t width = op.routes.shape[1];
    check.require(width % 8 == 0 && width <= kMaxWidth,
                  "routes must have a multiple of 8 columns, up to {}, not {}", kMaxWidth, width);
    routes.aligned(16);
    check.read("rows", op.rows).dtype(DType::i32).rank(2).matrix();
    const std::int64_t tokens = op.rows.shape[0];
    check.require(op.rows.shape[1] >= 1 && op.rows.shape[1] <= kMaxSlots,
                  "rows must have 1 to {} columns, not {}", kMaxSlots, op.rows.shape[1]);
    check.read("weights", op.weights).dtype(DType::f32).shape(op.rows.shape).matrix();
    check.written("out", op.out).dtype(kFloatTypes).shape({tokens, width}).matrix();
    check.require(op.shared || !op.shared_gate, "shared_gate needs shared");
    if (op.shared) check.read("shared", *op.shared).dtype(kFloatTypes).shape(op.out.shape).matrix();
    if (op.shared_gate)
      check.read("shared_gate", *op.shared_gate).dtype(kFloatTypes).shape({tokens, 1}).matrix();
    return check.finish();
  }
  static bool is_empty(const MoeCombine& op) { return op.out.elements() == 0; }
  static void twin(const MoeCombine& op) {
    moe::call_of(op).for_each_part(
        [&](const moe::Call& part) { moe::combine_twin(part, as_matrix(op.routes), moe::RowsBy::id); });
  }
  static auto kernels() { return moe::combine_kernels(); }
};

SAMEBITS_DEFINE_OP(MoeCombine);

}  // namespace samebits
