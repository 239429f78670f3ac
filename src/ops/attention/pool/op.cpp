#include "ops/attention/pool/op.hpp"

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/attention/row_places.hpp"
#include "ops/rowwise/by_item.hpp"

namespace samebits {

template <>
struct OpTraits<PoolBlocks> {
  static Device check(const PoolBlocks& op) {
    constexpr std::int64_t kMaxRatio = 1024;
    OverlapChecker check(PoolBlocks::kName);
    check.read("bias", op.bias).dtype(DType::f32).rank(2).matrix();
    check.written("entries", op.entries).dtype(kFloatTypes).rank(2).matrix();
    const std::int64_t ratio = op.bias.shape[0];
    const std::int64_t rows = op.entries.shape[0];
    const std::int64_t width = op.entries.shape[1];
    const bool overlaps = op.bias.shape[1] == 2 * width;
    check.require(ratio >= 1 && ratio <= kMaxRatio && (overlaps || op.bias.shape[1] == width),
                  "bias must have 1 to {} rows of {} or {} values, but has shape {}", kMaxRatio, width,
                  2 * width, to_string(op.bias.shape));
    attention::check_recent(check, op.recent, (overlaps ? 2 : 1) * ratio - 1);
    check.tensor("rows", op.recent.rows).shape({rows, 2 * op.bias.shape[1]});
    check.read("rings", op.recent.rings);
    attention::check_indices(check, "slots", op.slots).shape({rows});
    check.require(op.page_size >= 1 && op.page_size <= kMaxExtent, "page_size must be from 1 to 2^30, not {}",
                  op.page_size);
    check.written("entry_slots", op.entry_slots).dtype(DType::i32).shape({rows}).matrix();
    check.written("starts", op.starts).dtype(DType::i32).shape({rows}).matrix();
    check.written("last_blocks", op.last_blocks).dtype(DType::i32).shape({rows}).matrix();
    return check.finish();
  }
  static bool is_empty(const PoolBlocks& op) { return op.entries.shape[0] == 0; }
  static void twin(const PoolBlocks& op) { apply_by_item(attention::PoolRule(op)); }
  static auto kernels() { return attention::pool_variants(); }
};

SAMEBITS_DEFINE_OP(PoolBlocks);

}  // namespace samebits
