#include "layers/experts.hpp"

#include <algorithm>
#include <vector>

#include "layers/mlp.hpp"
#include "samebits/router.hpp"

namespace samebits {
namespace {

class Experts final : public Sublayer {
 public:
  Experts(const Scope& module, const ExpertsConfig& config) : config_(config) {
    const std::int64_t hidden = module.sizes.hidden;
    Layout::Scratch scratch(module.layout());
    // The router is not quantized: it is small, and its errors change which experts run.
    std::vector<WeightLoader::Module> gates{
        {.name = module.name("gate"), .outputs = config.experts, .as_stored = true}};
    if (config.shared_intermediate > 0) {
      // Where the experts are dealt out, a rank adds only its own columns of this one.
      shared_ = mlp(module / (config.gates_shared ? "shared_expert" : "shared_experts"),
                    {config.shared_intermediate, false, config.activation, config.names,
                     /*gathers=*/config.experts == 1},
                    scratch);
      shared_out_ = scratch.take(DType::f32, hidden);
      if (config.gates_shared)
        gates.push_back({.name = module.name("shared_expert_gate"), .outputs = 1, .as_stored = true});
    }
    router_ = module.weights.local(gates, hidden);
    if (config.hashes) {
      table_ = module.weights.indices(module.name("gate.tid2eid"),
                                      {module.sizes.vocabulary, config.experts_per_token}, config.experts);
    } else if (config.biased) {
      bias_ = module.weights.in_f32(module.name(config.biased->bias), {config.experts});
    }
    const std::size_t bytes_before = module.weights.placer.storage.bytes();
    const ExpertSizes sizes{config.experts, hidden, config.intermediate};
    const Ranks& ranks = module.weights.ranks;
    routed_ = {module.weights.experts(module.name("experts"), sizes, config.names, config.headroom), ranks,
               sizes, config.experts_per_token, scratch};
    logits_ = scratch.take(DType::f32, router_.outputs());
    weights_ = scratch.take(DType::f32, config.experts_per_token);
    ids_ = module.layout().columns(kChosenExperts, module.prefix, DType::i32, config.experts_per_token);
    module.layout().work(
        module.name("experts"),
        {.per_row = static_cast<double>(3 * config.experts_per_token * hidden * config.intermediate) /
                    Work::kExpertsRate / ranks.size(),
         .all_experts = Work::reading(module.weights.placer.storage.bytes() - bytes_before),
         .expert_share = static_cast<double>(config.experts_per_token) / static_cast<double>(config.experts),
         .expert_weights = 3 * config.experts * hidden * config.intermediate});
  }

  [[nodiscard]] InputForms reads() const override {
    return InputForms{.plain = true} | router_.reads() | (shared_ ? shared_->reads() : InputForms{});
  }

  // The residual takes the place of a shared expert.
  [[nodiscard]] bool can_add() const override { return !shared_ && routed_.holds_all(); }

  void run(const Forward& pass, const Input& x, const Output& out) const override {
    const TensorView logits = pass[logits_];
    MoeTokens tokens{.x = x.plain,
                     .ids = pass[ids_],
                     .weights = pass[weights_],
                     .out = out,
                     .activation = config_.activation};
    // The router comes first: the shared expert overwrites the quantized input.
    router_.multiply(pass.execute, x, logits);
    if (out.adds) tokens.shared = tokens.out;
    if (shared_) {
      shared_->run(pass, x, pass[shared_out_]);
      tokens.shared = pass[shared_out_];
      if (config_.gates_shared) tokens.shared_gate = logits.slice(1, config_.experts, 1);
    }
    const ExpertsConfig::BiasedRouter router = config_.biased.value_or(ExpertsConfig::BiasedRouter{});
    const Route route{.logits = logits.slice(1, 0, config_.experts),
                      .weights = tokens.weights,
                      .ids = tokens.ids,
                      .scoring = config_.biased ? router.scoring : Scoring::softmax,
                      .renormalize = config_.renormalize,
                      .scale = router.scale,
                      .bias = bias_,
                      .groups = router.groups,
                      .top_groups = router.top_groups,
                      .hash = table_ ? std::optional(RouteHash{*table_, pass.batch.ids}) : std::nullopt};
    pass.execute.notify(&Hook::before_experts, route, tokens);
    routed_.run(pass, route, tokens);
  }

 private:
  ExpertsConfig config_;
  Linear router_;  // With a shared expert, its gate is one more output.
  std::optional<TensorView> bias_;
  std::optional<TensorView> table_;
  std::unique_ptr<Sublayer> shared_;
  DealtExperts routed_;
  ScratchHandle logits_;
  ScratchHandle weights_;
  ScratchHandle shared_out_;
  ColumnsHandle ids_;
};

}  // namespace

ExpertsConfig ExpertsConfig::take(Config& config, bool renormalizes_by_default) {
  config.adopt("num_experts", config, "num_local_experts");
  config.drop({"output_router_logits", "router_aux_loss_coef"});  // For training.
  const std::int64_t count = config.size_at_most("num_experts", kMaxExperts);
  return {
      .experts = count,
      .experts_per_token = config.size_at_most("num_experts_per_tok", std::min(count, kMaxExpertsPerToken)),
      .intermediate = config.size("moe_intermediate_size"),
      .renormalize = config.flag("norm_topk_prob", renormalizes_by_default)};
}

ExpertsConfig ExpertsConfig::take_biased(Config& config, const BiasedRouter& defaults,
                                         std::int64_t default_shared) {
  config.adopt("num_experts", config, "n_routed_experts");
  ExpertsConfig taken = take(config, true);
  config.allow_only("scoring_func", defaults.scoring == Scoring::sigmoid ? "sigmoid" : "sqrtsoftplus");
  config.allow_only("topk_method", "noaux_tc");
  config.drop({"ep_size", "aux_loss_alpha", "seq_aux"});  // For training.

  const std::int64_t groups = config.size_at_most("n_group", Route::kMaxGroups, defaults.groups);
  const std::int64_t open = config.size_at_most("topk_group", groups, defaults.top_groups);
  if (taken.experts % groups != 0 || (groups > 1 && taken.experts == groups))
    config.refuse_option("n_group", fmt::format("= {} must divide the {} experts into groups of two or more",
                                                groups, taken.experts));
  if (taken.experts / groups * open < taken.experts_per_token)
    config.refuse_option("topk_group", fmt::format("= {} leaves fewer experts than a token's {}", open,
                                                   taken.experts_per_token));
  taken.biased = {
      static_cast<int>(groups), static_cast<int>(open),
      static_cast<float>(config.positive_within("routed_scaling_factor", 1e-30, 1e30, defaults.scale)),
      defaults.scoring, defaults.bias};
  if (default_shared == 0) config.drop_if("n_shared_experts", 0);
  if (default_shared > 0 || config.has("n_shared_experts"))
    taken.shared_intermediate =
        taken.intermediate * config.size_at_most("n_shared_experts", kMaxExpertsPerToken, default_shared);
  taken.gates_shared = false;
  return taken;
}

std::unique_ptr<Sublayer> experts(const Scope& module, const ExpertsConfig& config) {
  return std::make_unique<Experts>(module, config);
}

}  // namespace samebits
