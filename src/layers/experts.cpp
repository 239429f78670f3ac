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
      shared_ = mlp(module / "shared_expert", {config.shared_intermediate}, scratch);
      shared_out_ = scratch.take(DType::f32, hidden);
      gates.push_back({.name = module.name("shared_expert_gate"), .outputs = 1, .as_stored = true});
    }
    router_ = module.weights.linear(gates, hidden);
    routed_ = module.weights.experts(module.name("experts"), {config.experts, hidden, config.intermediate});
    logits_ = scratch.take(DType::f32, router_.outputs());
    weights_ = scratch.take(DType::f32, config.experts_per_token);
    ids_ = module.layout().columns(kChosenExperts, module.prefix, DType::i32, config.experts_per_token);
    module.layout().work(module.name("experts"),
                         {static_cast<double>(3 * config.experts_per_token * hidden * config.intermediate) /
                          Work::kExpertsRate});
  }

  [[nodiscard]] InputForms reads() const override {
    return InputForms{.plain = true} | router_.reads() | (shared_ ? shared_->reads() : InputForms{});
  }

  void run(const Forward& pass, const Input& x, const TensorView& out) const override {
    const TensorView logits = pass[logits_];
    MoeTokens tokens{.x = x.plain, .ids = pass[ids_], .weights = pass[weights_], .out = out};
    // The router comes first: the shared expert overwrites the quantized input.
    router_.multiply(pass.execute, x, logits);
    if (shared_) {
      shared_->run(pass, x, pass[shared_out_]);
      tokens.shared = pass[shared_out_];
      tokens.shared_gate = logits.slice(1, config_.experts, 1);
    }
    const Route route{.logits = logits.slice(1, 0, config_.experts),
                      .weights = tokens.weights,
                      .ids = tokens.ids,
                      .renormalize = config_.renormalize};
    pass.execute.notify(&Hook::before_experts, route, tokens);
    routed_(pass.execute, route, tokens);
  }

 private:
  ExpertsConfig config_;
  Linear router_;  // With a shared expert, its gate is one more output.
  std::unique_ptr<Sublayer> shared_;
  ExpertProducts routed_;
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

std::unique_ptr<Sublayer> experts(const Scope& module, const ExpertsConfig& config) {
  return std::make_unique<Experts>(module, config);
}

}  // namespace samebits
