#include "ops/moe/deal/op.hpp"

#include <limits>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/rowwise/by_item.hpp"

namespace samebits {

template <>
struct OpTraits<DealRoutes> {
  static Device check(const DealRoutes& op) {
    OverlapChecker check(DealRoutes::kName);
    check.read("ids", op.ids).dtype(DType::i32).rank(2).matrix();
    check.read("weights", op.weights).dtype(DType::f32).shape(op.ids.shape).matrix();
    check.written("own_ids", op.own_ids).dtype(DType::i32).shape(op.ids.shape).matrix();
    check.written("rows", op.rows).dtype(DType::i32).rank(2).matrix();
    check.require(op.rows.shape[0] == op.ids.shape[0] && op.ids.shape[1] > 0 && op.rows.shape[1] > 0 &&
                      op.rows.shape[1] % op.ids.shape[1] == 0,
                  "rows must have as many slots for each of the ids {}, but has shape {}",
                  to_string(op.ids.shape), to_string(op.rows.shape));
    check.written("slot_weights", op.slot_weights).dtype(DType::f32).shape(op.rows.shape).matrix();
    check.require(op.experts > 0 && op.rank >= 0 && op.rank < op.ranks,
                  "{} experts cannot be dealt to rank {} of {}", op.experts, op.rank, op.ranks);
    check.require(op.rows.elements() <= std::numeric_limits<int>::max() / op.ranks,
                  "{} slots on {} ranks are too many", op.rows.elements(), op.ranks);
    return check.finish();
  }
  static bool is_empty(const DealRoutes& op) { return op.ids.shape[0] == 0; }
  static void twin(const DealRoutes& op) { apply_by_item(moe::DealRule(op)); }
  static auto kernels() { return moe::deal_variants(); }
};

SAMEBITS_DEFINE_OP(DealRoutes);

}  // namespace samebits
