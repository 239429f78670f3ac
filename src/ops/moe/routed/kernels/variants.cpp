#include "ops/moe/routed/op.hpp"

#if SAMEBITS_HAS_CUDA
#include <algorithm>

#include "ops/moe/exl3/kernels/by_route.hpp"
#include "ops/moe/stacked/kernels/by_route.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {
namespace {

void launch_in_turn(const RoutedExperts& op, const Launch& launch) {
  Launch unforced = launch;
  unforced.variant = {};
  run(op.route, unforced);
  std::visit([&](const auto& experts) { run(experts, unforced); }, op.experts);
}

void launch_by_route(const RoutedExperts& op, const Launch& launch) {
  const router::Call routing = router::call_of(op.route);
  std::visit(
      [&]<class Op>(const Op& experts) {
        if constexpr (std::is_same_v<Op, Exl3Moe>) {
          exl3_moe::launch_by_route(experts, routing, launch);
        } else {
          moe::launch_by_route(moe::layer_of(experts), routing, launch);
        }
      },
      op.experts);
}

bool fits_by_route(const RoutedExperts& op) {
  const Route& route = op.route;
  const auto fits = [&](const auto& experts) {
    return same_view(experts.tokens.ids, route.ids) && same_view(experts.tokens.weights, route.weights) &&
           std::ranges::count(variants(experts), moe::kByRoute) > 0;
  };
  return router::is_plain_softmax(route) && route.logits.dtype == DType::f32 && !route.padding &&
         route.logits.shape[1] <= moe::kMaxOwnChoices && std::visit(fits, op.experts);
}

Plan plan_experts(const RoutedExperts& op) {
  return std::visit([](const auto& experts) { return plan(experts); }, op.experts);
}

std::size_t workspace_bytes(const RoutedExperts& op) { return plan_experts(op).workspace_bytes; }

constexpr Variant<RoutedExperts> kVariants[] = {
    {"in_turn", launch_in_turn, nullptr, workspace_bytes},
    {moe::kByRoute, launch_by_route, fits_by_route, workspace_bytes, Sets::hopper},
};

}  // namespace

std::span<const Variant<RoutedExperts>> routed_experts_kernels() { return kVariants; }

// The experts' own sweep decides.
std::string_view choose_routed_experts(const RoutedExperts& op) { return plan_experts(op).variant; }

}  // namespace samebits
#endif
