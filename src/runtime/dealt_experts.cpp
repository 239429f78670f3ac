#include "runtime/dealt_experts.hpp"

#include <utility>

#include "runtime/deal.hpp"

namespace samebits {

DealtExperts::DealtExperts(Held held, const Ranks& ranks, const ExpertSizes& sizes, std::int64_t routes,
                           Layout::Scratch& scratch)
    : held_(std::move(held.products)), holds_all_(!ranks.shares(sizes.experts).is_divided()) {
  if (holds_all_) return;
  padded_ = scratch.take(DType::f32,
                         Deal::padded_columns(Deal::cuts_of(sizes.hidden, ranks.size()).of(ranks.rank())));
  own_ids_ = scratch.take(DType::i32, routes);
  rows_ = scratch.take(DType::i32, routes * held.pieces);
  weights_ = scratch.take(DType::f32, routes * held.pieces);
  routes_ = scratch.take(DType::f32, routes * held.pieces * sizes.hidden);
}

void DealtExperts::run(const Forward& pass, const Route& route, const MoeTokens& tokens) const {
  if (holds_all_) return held_(pass.execute, &route, tokens);
  pass.execute(route);
  const TensorView routes =
      TensorView::packed(pass[routes_].data, DType::f32,
                         {tokens.out.shape[0], rows_.columns, tokens.out.shape[1]}, tokens.out.device);
  const Deal deal{static_cast<int>(route.logits.shape[1]),
                  pass[own_ids_],
                  pass[rows_],
                  pass[weights_],
                  routes,
                  pass[padded_]};
  deal.run(pass.execute, tokens, [&] {
    held_(pass.execute, nullptr,
          {.x = tokens.x,
           .ids = deal.own_ids,
           .weights = tokens.weights,
           .out = tokens.out,  // This sum is not used.
           .activation = tokens.activation,
           .captures = {.fc2 = routes}});
  });
}

}  // namespace samebits
