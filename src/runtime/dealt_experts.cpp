#include "runtime/dealt_experts.hpp"

#include <utility>

#include "ops/moe/deal/op.hpp"
#include "samebits/moe_combine.hpp"

namespace samebits {

DealtExperts::DealtExperts(Held held, const Ranks& ranks, const ExpertSizes& sizes, std::int64_t routes,
                           Layout::Scratch& scratch)
    : held_(std::move(held.products)) {
  if (!ranks.shares(sizes.experts).is_divided()) return;
  ranks_ = &ranks;
  // They are the shared expert's own columns, if it has more than a block.
  columns_ = ranks.shares(sizes.hidden, sizes.hidden > Shares::kBlock ? Shares::kBlock : Executor::kPadding);
  if (!columns_.is_divided())
    refuse("a hidden size of {} is too small for experts on several ranks", sizes.hidden);
  const std::int64_t cut = columns_.of(ranks.rank()).count;
  if (cut % Executor::kPadding != 0)
    padded_ = scratch.take(DType::f32, 2 * round_up(cut, Executor::kPadding));
  own_ids_ = scratch.take(DType::i32, routes);
  rows_ = scratch.take(DType::i32, routes * held.pieces);
  weights_ = scratch.take(DType::f32, routes * held.pieces);
  routes_ = scratch.take(DType::f32, routes * held.pieces * sizes.hidden);
}

void DealtExperts::run(const Forward& pass, const Route& route, const MoeTokens& tokens) const {
  if (ranks_ == nullptr) return held_(pass.execute, &route, tokens);
  pass.execute(route);
  pass.execute(DealRoutes{tokens.ids, tokens.weights, pass[own_ids_], pass[rows_], pass[weights_],
                          static_cast<int>(route.logits.shape[1]), ranks_->size(), ranks_->rank()});

  const std::int64_t rows = tokens.x.shape[0];
  const TensorView routes = TensorView::packed(pass[routes_].data, DType::f32,
                                               {rows, rows_.columns, columns_.total()}, tokens.x.device);
  held_(pass.execute, nullptr,
        {.x = tokens.x,
         .ids = pass[own_ids_],
         .weights = tokens.weights,
         .out = tokens.out,  // This sum is not used.
         .activation = tokens.activation,
         .captures = {.fc2 = routes}});

  combine(pass, pass.execute.exchange(columns_, routes.reshape({rows * rows_.columns, columns_.total()})),
          tokens);
  pass.execute.gather(columns_, tokens.out);
}

void DealtExperts::combine(const Forward& pass, const TensorView& routes, const MoeTokens& tokens) const {
  const Share cut = columns_.of(ranks_->rank());
  if (cut.count == 0) return;
  MoeCombine op{routes,
                pass[rows_],
                pass[weights_],
                cut.columns_of(tokens.out),
                tokens.shared ? std::optional(cut.columns_of(*tokens.shared)) : std::nullopt,
                tokens.shared_gate};
  if (!padded_) return pass.execute(op);

  const TensorView both = pass[*padded_];
  op.out = both.slice(1, 0, routes.shape[1]);
  if (op.shared) {
    pass.execute.copy(*op.shared, both.slice(1, routes.shape[1], cut.count));
    op.shared = columns_from(both, routes.shape[1]);
  }
  pass.execute(op);
  pass.execute.copy(both.slice(1, 0, cut.count), cut.columns_of(tokens.out));
}

}  // namespace samebits
