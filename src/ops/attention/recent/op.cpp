#include "ops/attention/recent/op.hpp"

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/attention/layout.hpp"
#include "ops/attention/row_places.hpp"
#include "ops/rowwise/by_item.hpp"

namespace samebits {

void attention::check_recent(OverlapChecker& check, const RecentRows& recent, std::int64_t reach) {
  check.read("rows", recent.rows).dtype(kFloatTypes).rank(2).matrix().aligned(kChunkBytes);
  const std::int64_t width = recent.rows.shape[1];
  check.require(width > 0 && width * size_of(recent.rows.dtype) % kChunkBytes == 0,
                "rows must be a positive multiple of {} bytes, but have {} values", kChunkBytes, width);
  check_head_rows(check, "rings", recent.rings).rank(3).dtype(recent.rows.dtype).aligned(kChunkBytes);
  check.tensor("rings", recent.rings).shape(with_last(recent.rings.shape, width));
  check.require(recent.rings.shape[1] >= std::max<std::int64_t>(reach, 1),
                "rings must hold at least {} tokens, not {}", std::max<std::int64_t>(reach, 1),
                recent.rings.shape[1]);
  check_indices(check, "states", recent.states);
  check_indices(check, "qo_indptr", recent.qo_indptr).shape({recent.states.shape[0] + 1});
  check_indices(check, "positions", recent.positions).shape({recent.rows.shape[0]});
  check_indices(check, "requests", recent.requests).shape({recent.rows.shape[0]});
}

template <>
struct OpTraits<KeepRecent> {
  static Device check(const KeepRecent& op) {
    OverlapChecker check(KeepRecent::kName);
    attention::check_recent(check, op.recent, 0);
    check.written("rings", op.recent.rings);
    return check.finish();
  }
  static bool is_empty(const KeepRecent& op) { return op.recent.rows.shape[0] == 0; }
  static void twin(const KeepRecent& op) { apply_by_item(attention::KeepRule(op)); }
  static auto kernels() { return attention::keep_variants(); }
};

SAMEBITS_DEFINE_OP(KeepRecent);

}  // namespace samebits
