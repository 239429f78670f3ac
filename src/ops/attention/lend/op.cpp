#include "ops/attention/lend/op.hpp"

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"

namespace samebits {
namespace {

std::int64_t entries_of(const LendRows& op) {
  if (op.lent) return op.lent->shape[0];
  return op.tokens ? op.tokens->elements() : 0;
}

}  // namespace

attention::LendRule::LendRule(const LendRows& op)
    : step(op.step),
      whole(op.whole),
      own(op.own),
      lookup(lookup_of(op.places, op.whole)),
      tokens(op.tokens ? as_matrix(*op.tokens) : Matrix{}),
      listed(Divisor::of(op.tokens ? static_cast<int>(tokens.columns) : 1)),
      lent(op.lent ? as_matrix(*op.lent) : Matrix{}),
      first(static_cast<int>(op.first)),
      ranks(Divisor::of(op.ranks)),
      rank(op.rank),
      by_pages(op.by_pages),
      rows(entries_of(op)),
      items(static_cast<int>(op.whole.shape[2] * size_of(op.whole.dtype) / sizeof(ByteChunk))) {}

template <>
struct OpTraits<LendRows> {
  static Device check(const LendRows& op) {
    using enum LendRows::Step;
    OverlapChecker check(LendRows::kName);
    const auto used = [&](std::string_view name, const TensorView& view, LendRows::Step writer) {
      return op.step == writer ? check.written(name, view) : check.read(name, view);
    };
    check.require(op.rank >= 0 && op.rank < op.ranks, "there is no rank {} of {}", op.rank, op.ranks);
    attention::check_token_rows(check, "whole", op.whole);
    attention::check_token_rows(check, "own", op.own);
    const std::int64_t width = op.whole.shape[2];
    check.require(width > 0 && width * size_of(op.whole.dtype) % sizeof(ByteChunk) == 0,
                  "rows must be a positive multiple of {} bytes, but have {} values", sizeof(ByteChunk),
                  width);
    used("whole", op.whole, collect).matrix();
    used("own", op.own, keep)
        .dtype(op.whole.dtype)
        .shape({ceil_div(op.whole.shape[0], op.by_pages ? op.ranks : 1),
                ceil_div(op.whole.shape[1], op.by_pages ? 1 : op.ranks), width})
        .matrix();

    if (op.tokens) check.read("tokens", *op.tokens).dtype(DType::i32).rank(2).matrix();
    check.tensor("requests", op.places.requests);
    attention::check_places(check, op.places, op.tokens.value_or(op.places.requests).shape[0]);
    check.require(op.step == keep ? op.tokens && !op.lent : op.lent.has_value(),
                  "`keep` takes tokens and no lent rows, which the other steps need");
    if (op.lent) {
      used("lent", *op.lent, lend).dtype(op.whole.dtype).rank(2).matrix().aligned(sizeof(ByteChunk));
      check.tensor("lent", *op.lent).shape(with_last(op.lent->shape, width));
    }
    const std::int64_t most = op.tokens ? std::min(op.tokens->elements(), kMaxExtent) : kMaxExtent;
    check.require(op.first >= 0 && op.first <= most - entries_of(op), "{} entries from {} on are past the {}",
                  entries_of(op), op.first, most);
    return check.finish();
  }
  static bool is_empty(const LendRows& op) { return entries_of(op) == 0; }
  static void twin(const LendRows& op) { apply_by_item(attention::LendRule(op)); }
  static auto kernels() { return attention::lend_variants(); }
};

SAMEBITS_DEFINE_OP(LendRows);

}  // namespace samebits
