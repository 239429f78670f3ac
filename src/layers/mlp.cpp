#include "layers/mlp.hpp"

namespace samebits {
namespace {

class Mlp final : public Sublayer {
 public:
  Mlp(const Scope& module, const MlpConfig& config, Layout::Scratch& scratch)
      : gate_up_(module.weights.linear({{module.name(config.names[0]), config.intermediate, config.has_bias},
                                        {module.name(config.names[1]), config.intermediate, config.has_bias}},
                                       module.sizes.hidden)),
        down_(module.weights.linear({{module.name(config.names[2]), module.sizes.hidden, config.has_bias}},
                                    config.intermediate)),
        projected_(scratch.take(module.weights.dtype(), gate_up_.outputs())),
        activation_(config.activation) {}

  [[nodiscard]] InputForms reads() const override { return gate_up_.reads(); }

  void run(const Forward& pass, const Input& x, const TensorView& out) const override {
    const TensorView projected = pass[projected_];
    const std::int64_t width = projected.shape[1] / 2;
    const TensorView gate = projected.slice(1, 0, width);
    gate_up_.multiply(pass.execute, x, projected);
    down_.apply_after(pass,
                      SwiGlu{.gate = gate, .up = projected.slice(1, width, width), .activation = activation_},
                      gate, out);
  }

 private:
  Linear gate_up_;
  Linear down_;
  ScratchHandle projected_;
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
