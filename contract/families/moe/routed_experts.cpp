// RoutedExperts, on cases of the three formats whose routes now come from logits.
#include <fmt/core.h>

#include <algorithm>

#include "families/families.hpp"
#include "families/moe/moe_tokens.hpp"
#include "ops/moe/routed/op.hpp"
#include "ops/moe/stacked/op.hpp"
#include "reference/router.hpp"

namespace samebits::contract {
namespace {

using enum DType;

Route route_of(const Views& v) { return {v["logits"], v["weights"], v["ids"]}; }

// The experts are held to float64 on the routes that the twin chose.
std::vector<Expectation> expectations(const Case& experts, Views v) {
  const Dims shape = v["ids"].shape;
  const Tensor ids(i32, shape);
  const Tensor weights(f32, shape);
  for (auto& [name, view] : v.entries) view = name == "ids" ? ids : name == "weights" ? weights : view;
  run(route_of(v));
  std::vector<Expectation> all = experts.reference(v);

  const reference::Router router{static_cast<int>(shape[1])};
  Expectation chosen{"ids"};
  Expectation weighted{"weights"};
  for (std::int64_t row = 0; row < shape[0]; ++row) {
    const std::vector<double> logits = values_of(v["logits"].slice(0, row, 1));
    const reference::Routes routes = reference::route(router, logits);
    chosen.exact.insert(chosen.exact.end(), routes.ids.begin(), routes.ids.end());
    for (const double weight : routes.weights) {
      weighted.exact.push_back(weight);
      weighted.bound.push_back(weight * reference::route_bound(router, logits, routes));
    }
  }
  all.insert(all.end(), {chosen, weighted});
  return all;
}

// With more logits than experts, some routes are skipped. The first row has a tie, and any third one a NaN.
template <class Op>
Case case_of(const std::string& name, std::int64_t logits, bool small = false) {
  const std::vector<Case> cases = spec_named(Op::kName).cases;
  const Case experts = *std::ranges::find(cases, name, &Case::name);
  Case result{.name = fmt::format("{}_{}_of{}", Op::kName, name, logits),
              .operands = experts.operands,
              .small = small};
  for (Operand& operand : result.operands) {
    if (operand.name == "ids" || operand.name == "weights")
      operand = output(operand.name, operand.dtype, operand.shape).by_row().spaced(1);
  }
  std::vector<std::pair<std::int64_t, float>> planted{{0, 9.0F}, {2, 9.0F}};
  if (experts.rows() > 2) planted.emplace_back(2 * logits + 1, kNan);
  result.operands.push_back(input("logits", f32, {experts.rows(), logits}).with(planted).by_row().spaced(4));
  result.bind = [experts](const Views& v) {
    return RoutedExperts{route_of(v), experts.bind(v).template as<Op>()};
  };
  if (experts.reference) result.reference = [experts](const Views& v) { return expectations(experts, v); };
  return result;
}

void run_apart(RoutedExperts op, Session& session) {
  session.run(op.route);
  std::visit([&](const auto& experts) { session.run(experts); }, op.experts);
}

void leave_weights_whole(RoutedExperts op, Session& session) {
  op.route.renormalize = false;
  session.run(op);
}

void bake_in_logits(RoutedExperts op, Session& session) {
  op.route.logits = session.snapshot(op.route.logits);
  session.run(op);
}

}  // namespace

Spec routed_experts_spec() {
  const Case plain = case_of<Fp8Moe>("t5_h256_i128_e4_top4", 8, true);
  Spec spec{
      RoutedExperts::kName,
      {plain, case_of<Fp8Moe>("t9_h203_i77_e5_top3", 8), case_of<Fp8Moe>("t3_h136_i200_e264_top10", 264),
       case_of<DenseMoe>("t1_h1152_i384_e6_top4", 8), case_of<Exl3Moe>("mul1_t16_h384_i128_e8_top8", 8),
       case_of<Exl3Moe>("mcg_t7_h328_i640_e3_top3", 8)},
      {{"weights not renormalised", Gate::accuracy, plain.name, leave_weights_whole},
       {"logits baked in at capture", Gate::graphs, plain.name, bake_in_logits}},
      {{.name = "the router, then the experts", .routine = run_apart}},
      Products::fp8,
      moe::kNarrowRoutesSince,
      /*had_earlier_order=*/true};
  spec.earlier_cases = without_references(spec.cases);
  return spec;
}

}  // namespace samebits::contract
