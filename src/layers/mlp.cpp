#include "layers/mlp.hpp"

namespace samebits {
namespace {

class Mlp final : public Sublayer {
 public:
  Mlp(const Scope& module, const MlpConfig& config, Layout::Scratch& scratch)
      : gate_up_(module.weights.linear({{module.name("gate_proj"), config.intermediate, config.has_bias},
                                        {module.name("up_proj"), config.intermediate, config.has_bias}},
                                       module.sizes.hidden)),
        down_(module.weights.linear({{module.name("down_proj"), module.sizes.hidden, config.has_bias}},
                                    config.intermediate)),
        projected_(scratch.take(module.weights.dtype(), gate_up_.outputs())) {}

  [[nodiscard]] InputForms reads() const override { return gate_up_.reads(); }

  void run(const Forward& pass, const Input& x, const TensorView& out) const override {
    const TensorView projected = pass[projected_];
    const std::int64_t width = projected.shape[1] / 2;
    const TensorView gate = projected.slice(1, 0, width);
    gate_up_.multiply(pass.execute, x, projected);
    down_.apply_after(pass, SwiGlu{.gate = gate, .up = projected.slice(1, width, width)}, gate, out);
  }

 private:
  Linear gate_up_;
  Linear down_;
  ScratchHandle projected_;
};

}  // namespace

std::unique_ptr<Sublayer> mlp(const Scope& module, const MlpConfig& config, Layout::Scratch& scratch) {
  return std::make_unique<Mlp>(module, config, scratch);
}

std::unique_ptr<Sublayer> mlp(const Scope& module, const MlpConfig& config) {
  Layout::Scratch scratch(module.layout());
  return mlp(module, config, scratch);
}

}  // namespace samebits
