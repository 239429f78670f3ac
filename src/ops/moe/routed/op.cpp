#include "ops/moe/routed/op.hpp"

#include "core/check.hpp"
#include "core/dispatch.hpp"

namespace samebits {

extern template Plan plan(const Route&, const Launch&);
extern template Plan run(const Route&, const Launch&);
extern template Plan plan(const Fp8Moe&, const Launch&);
extern template Plan run(const Fp8Moe&, const Launch&);
extern template Plan plan(const DenseMoe&, const Launch&);
extern template Plan run(const DenseMoe&, const Launch&);
extern template Plan plan(const Exl3Moe&, const Launch&);
extern template Plan run(const Exl3Moe&, const Launch&);

template <>
struct OpTraits<RoutedExperts> {
  static Device check(const RoutedExperts& op) {
    plan(op.route);
    return std::visit(
        [&](const auto& experts) {
          plan(experts);
          Checker check(RoutedExperts::kName);
          check.tensor("logits", op.route.logits);
          check.tensor("out", experts.tokens.out).apart_from("logits", op.route.logits);
          check.tensor("ids", op.route.ids).shape(experts.tokens.ids.shape).apart_from("x", experts.tokens.x);
          check.tensor("weights", op.route.weights).apart_from("x", experts.tokens.x);
          return check.device();
        },
        op.experts);
  }
  static bool is_empty(const RoutedExperts& op) { return op.route.ids.elements() == 0; }
  static void twin(const RoutedExperts& op, int numerics) {
    run(op.route);
    std::visit([=](const auto& experts) { run(experts, {.numerics = numerics}); }, op.experts);
  }
  static auto kernels() { return routed_experts_kernels(); }
  static std::string_view choose(const RoutedExperts& op) { return choose_routed_experts(op); }
};

SAMEBITS_DEFINE_OP(RoutedExperts);

}  // namespace samebits
