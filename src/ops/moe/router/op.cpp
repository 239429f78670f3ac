// Checks and dispatch of the router.
#include "ops/moe/router/op.hpp"

#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "core/check.hpp"
#include "core/dispatch.hpp"

namespace samebits {
namespace {

void check_options(const Checker& check, const Route& op) {
  const std::int64_t experts = op.logits.shape[1];
  const std::int64_t chosen = op.ids.shape[1];
  check.require(experts >= 1 && experts <= Route::kMaxExperts, "logits must have 1 to {} experts, not {}",
                Route::kMaxExperts, experts);
  check.require(chosen >= 1 && chosen <= Route::kMaxChosen, "ids must have 1 to {} columns, not {}",
                Route::kMaxChosen, chosen);
  check.require(op.scoring <= Scoring::sqrt_softplus, "there is no scoring {}", static_cast<int>(op.scoring));
  check.require(std::isfinite(op.scale) && op.scale > 0, "scale must be finite and positive, not {}",
                op.scale);
  check.require(op.groups >= 1 && op.groups <= Route::kMaxGroups && experts % op.groups == 0,
                "groups must be from 1 to {} and divide the {} experts, not {}", Route::kMaxGroups, experts,
                op.groups);
  check.require(op.top_groups >= 1 && op.top_groups <= op.groups, "top_groups must be from 1 to {}, not {}",
                op.groups, op.top_groups);
  const std::int64_t open = experts / op.groups * op.top_groups;
  check.require(chosen <= open, "ids has {} columns, but there are only {} experts to choose from", chosen,
                open);
  check.require(!op.bias || op.top_groups == op.groups || op.groups < experts,
                "with a bias, groups must have at least 2 experts each");
  check.require(!op.hash || (!op.bias && op.groups == 1),
                "hash fixes the experts, so it takes no bias or groups");
}

void check_overlaps(Checker& check, const Route& op) {
  using Named = std::pair<std::string_view, const TensorView*>;
  std::vector<Named> others{{"logits", &op.logits}};
  if (op.bias) others.emplace_back("bias", &*op.bias);
  if (op.padding) others.emplace_back("padding", &*op.padding);
  if (op.hash)
    others.insert(others.end(), {{"hash.table", &op.hash->table}, {"hash.token_ids", &op.hash->token_ids}});
  const auto written = [&](std::string_view name, const TensorView& view) {
    for (const auto& [other_name, other] : others) check.tensor(name, view).apart_from(other_name, *other);
    others.emplace_back(name, &view);
  };
  written("weights", op.weights);
  written("ids", op.ids);
  if (op.token_expert_indices) written("token_expert_indices", *op.token_expert_indices);
}

}  // namespace

template <>
struct OpTraits<Route> {
  static Device check(const Route& op) {
    Checker check(Route::kName);
    check.tensor("logits", op.logits).dtype(kFloatTypes).rank(2).matrix();
    const Argument ids = check.tensor("ids", op.ids).dtype(DType::i32).rank(2).matrix();
    check_options(check, op);
    const std::int64_t rows = op.logits.shape[0];
    const std::int64_t chosen = op.ids.shape[1];
    ids.shape({rows, chosen});
    check.tensor("weights", op.weights).dtype(DType::f32).shape(op.ids.shape).matrix();
    if (op.bias) check.tensor("bias", *op.bias).dtype(DType::f32).shape({op.logits.shape[1]}).packed();
    if (op.padding) check.tensor("padding", *op.padding).dtype(DType::u8).shape({rows}).packed();
    if (op.hash) {
      const Argument table = check.tensor("hash.table", op.hash->table).dtype(DType::i32).rank(2).matrix();
      table.shape({op.hash->table.shape[0], chosen});
      check.tensor("hash.token_ids", op.hash->token_ids).dtype(DType::i32).shape({rows}).packed();
    }
    if (op.token_expert_indices) {
      check.tensor("token_expert_indices", *op.token_expert_indices)
          .dtype(DType::i32)
          .shape(op.ids.shape)
          .matrix();
      check.require(rows * chosen <= std::numeric_limits<std::int32_t>::max(),
                    "token_expert_indices cannot count {} routes in 32 bits", rows * chosen);
    }
    check_overlaps(check, op);
    return check.device();
  }
  static bool is_empty(const Route& op) { return op.ids.elements() == 0; }
  static void twin(const Route& op) { router::run_twin(op); }
  static auto kernels() { return router::kernels(); }
  static TuningKey key(const Route& op) {
    return {Route::kName, op.logits.shape[0], {{{"e", op.logits.shape[1]}, {"top", op.ids.shape[1]}}}};
  }
};

SAMEBITS_DEFINE_OP(Route);

}  // namespace samebits
