#include "layers/mlp.hpp"

namespace samebits {
namespace {

class Mlp final : public Sublayer {
 public:
  Mlp(const Scope& module, const MlpConfig& config, Layout::Scratch& scratch)
      : activation_(config.activation) {
    const WeightLoader& weights = module.weights;
    const Shares columns = weights.ranks.shares(config.intermediate, Shares::kBlock);
    const auto projection = [&](std::string_view name) {
      return WeightLoader::Module{.name = module.name(name),
                                  .outputs = config.intermediate,
                                  .has_bias = config.has_bias,
                                  .only = {columns.held()}};
    };
    gate_up_ = weights.local({projection(config.names[0]), projection(config.names[1])}, module.sizes.hidden);
    down_ = weights.linear({{module.name(config.names[2]), module.sizes.hidden, config.has_bias}}, columns);
    down_.gathers = config.gathers;
    projected_ = scratch.take(weights.dtype(), gate_up_.outputs());
    if (columns.is_divided()) activated_ = scratch.take(weights.dtype(), config.intermediate);
  }

  [[nodiscard]] InputForms reads() const override { return gate_up_.reads(); }
  [[nodiscard]] bool can_add() const override { return down_.can_add(); }

  void run(const Forward& pass, const Input& x, const Output& out) const override {
    const TensorView projected = pass[projected_];
    const std::int64_t width = projected.shape[1] / 2;
    const TensorView gate = projected.slice(1, 0, width);
    const TensorView activated = activated_ ? pass[*activated_] : gate;
    const Input input = down_.to_produce(pass, activated);
    if (gate_up_.activate(pass.execute, x, activation_, input.plain)) {
      complete(pass.execute, input);
    } else {
      gate_up_.multiply(pass.execute, x, projected);
      const SwiGlu swiglu{.gate = gate, .up = projected.slice(1, width, width), .activation = activation_};
      if (down_.apply_activated(pass, swiglu, out)) return;
      produce(pass.execute, swiglu, input);
    }
    down_.apply_produced(pass, activated, out);
  }

 private:
  Linear gate_up_;
  Linear down_;
  ScratchHandle projected_;
  std::optional<ScratchHandle> activated_;  // Otherwise the activation takes the place of the gate.
  Activation activation_;
};

}  // namespace

Activation take_limited_swiglu(Config& config) {
  return {.kind = Activation::Kind::limited_swiglu,
          .limit = static_cast<float>(config.positive_within("swiglu_limit", 1e-30, 1e30, 10))};
}

std::unique_ptr<Sublayer> mlp(const Scope& module, const MlpConfig& config, Layout::Scratch& scratch) {
  return std::make_unique<Mlp>(module, config, scratch);
}

std::unique_ptr<Sublayer> mlp(const Scope& module, const MlpConfig& config) {
  Layout::Scratch scratch(module.layout());
  return mlp(module, config, scratch);
}

}  // namespace samebits
