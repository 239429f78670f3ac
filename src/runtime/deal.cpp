#include "runtime/deal.hpp"

#include "ops/moe/deal/op.hpp"
#include "ops/rowwise/split/op.hpp"
#include "samebits/moe_combine.hpp"

namespace samebits {
namespace {

void combine_padded(OpRunner& execute, MoeCombine op, const TensorView& room) {
  const std::int64_t rows = op.out.shape[0];
  const std::int64_t width = op.routes.shape[1];
  const auto padded = [&](const TensorView& like, std::int64_t which) {
    return TensorView::packed(room.as<float>() + which * rows * width, like.dtype, {rows, width},
                              like.device);
  };
  const auto copy = [&](const TensorView& matrix, const TensorView& part, bool joins) {
    execute(SplitColumns{matrix, part.reshape({1, rows, width}), {0, matrix.shape[1]}, joins});
  };
  const TensorView out = op.out;
  op.out = padded(out, 0);
  if (op.shared) {
    copy(*op.shared, padded(*op.shared, 1), /*joins=*/false);
    op.shared = padded(*op.shared, 1);
  }
  execute(op);
  copy(out, op.out, /*joins=*/true);
}

}  // namespace

Shares Deal::cuts_of(std::int64_t hidden, int ranks) {
  return Shares::for_each_rank(hidden, hidden > Shares::kBlock ? Shares::kBlock : Collectives::kPadding,
                               ranks);
}

std::int64_t Deal::padded_columns(Share cut) {
  return cut.count % Collectives::kPadding == 0 ? 0 : 2 * round_up(cut.count, Collectives::kPadding);
}

void Deal::run(Collectives& ranks, const MoeTokens& tokens,
               const std::function<void()>& compute_routes) const {
  ranks(DealRoutes{tokens.ids, tokens.weights, own_ids, rows, weights, experts, ranks.ranks(), ranks.rank()});
  compute_routes();

  const Shares cuts = cuts_of(routes.shape[2], ranks.ranks());
  const Share cut = cuts.of(ranks.rank());
  const MoeCombine op{ranks.exchange(cuts, routes.reshape({rows.elements(), cuts.total()})),
                      rows,
                      weights,
                      cut.columns_of(tokens.out),
                      tokens.shared ? std::optional(cut.columns_of(*tokens.shared)) : std::nullopt,
                      tokens.shared_gate};
  if (padded_columns(cut) > 0) {
    combine_padded(ranks, op, padded);
  } else if (cut.count > 0) {
    ranks(op);
  }
  ranks.join(cuts, tokens.out);
}

}  // namespace samebits
