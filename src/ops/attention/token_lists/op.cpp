// Checks and twins of ExpandBlocks and ResolveSlots.

#include "ops/attention/token_lists/op.hpp"

#include <limits>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "core/parallel.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {
namespace {

Argument indices(const Argument& argument, int rank) {
  return argument.dtype(DType::i32).rank(rank).matrix();
}

void check_table(OverlapChecker& check, const PageTable& table, std::int64_t rows) {
  indices(check.read("requests", table.requests), 1).shape({rows});
  indices(check.read("kv_indptr", table.kv_indptr), 1);
  indices(check.read("kv_indices", table.kv_indices), 1);
  check.require(table.kv_indptr.shape[0] >= 1, "kv_indptr must have an entry more than there are requests");
  check.require(table.page_size >= 1 && table.page_size <= kMaxExtent,
                "page_size must be from 1 to 2^30, not {}", table.page_size);
  check.require(table.pages >= 0 && table.pages <= std::numeric_limits<int>::max() / table.page_size,
                "the cache must have fewer than 2^31 slots, not {} pages of {}", table.pages,
                table.page_size);
}

template <class Rule>
void write_lists(const Rule& rule) {
  parallel_for(rule.list.rows, rows_per_piece(rule.list.columns), [&](std::int64_t first, std::int64_t end) {
    for (auto row = static_cast<int>(first); row < end; ++row) {
      for (int place = 0; place < rule.list.columns; ++place) rule.write(row, place);
    }
  });
}

}  // namespace

template <>
struct OpTraits<ExpandBlocks> {
  static Device check(const ExpandBlocks& op) {
    constexpr std::int64_t kMaxRatio = 1024;
    OverlapChecker check(ExpandBlocks::kName);
    check.require(op.ratio >= 1 && op.ratio <= kMaxRatio, "ratio must be from 1 to {}, not {}", kMaxRatio,
                  op.ratio);
    const Argument list = indices(check.written("list", op.list), 2);
    const std::int64_t rows = op.list.shape[0];
    if (op.counts) indices(check.written("counts", *op.counts), 1).shape({rows});
    indices(check.read("blocks", op.blocks), 2);
    check.require(op.blocks.shape[1] >= 1, "blocks must have a column");
    list.shape({op.blocks.shape[0], (op.blocks.shape[1] + 1) * op.ratio - 1});
    indices(check.read("positions", op.positions), 1).shape({rows});
    if (op.table) check_table(check, *op.table, rows);
    return check.finish();
  }
  static bool is_empty(const ExpandBlocks& op) { return op.list.elements() == 0; }
  static void twin(const ExpandBlocks& op) { write_lists(sparse::Expansion::of(op)); }
  static auto kernels() { return sparse::expansion_variants(); }
};

template <>
struct OpTraits<ResolveSlots> {
  static Device check(const ResolveSlots& op) {
    OverlapChecker check(ResolveSlots::kName);
    const Argument slots = indices(check.written("slots", op.slots), 2);
    indices(check.read("tokens", op.tokens), 2);
    slots.shape(op.tokens.shape);
    check_table(check, op.table, op.slots.shape[0]);
    return check.finish();
  }
  static bool is_empty(const ResolveSlots& op) { return op.slots.elements() == 0; }
  static void twin(const ResolveSlots& op) { write_lists(sparse::Resolution::of(op)); }
  static auto kernels() { return sparse::resolution_variants(); }
};

SAMEBITS_DEFINE_OP(ExpandBlocks);
SAMEBITS_DEFINE_OP(ResolveSlots);

}  // namespace samebits
