#include "layers/pre_norm.hpp"

namespace samebits {
namespace {

class PreNorm final : public Connection {
 public:
  PreNorm(const Scope& module, const NormConfig& config)
      : weight_(module.weights.vector(module.name("weight"), {module.sizes.hidden}, config.adds_one)),
        epsilon_(config.epsilon) {}

  [[nodiscard]] bool is_plain_sum() const override { return true; }

  void run(const Forward& pass, const Input& next) const override {
    produce(pass.execute,
            RmsNorm{.x = pass.residual, .weight = weight_, .delta = pass.pending, .epsilon = epsilon_}, next);
  }

 private:
  TensorView weight_;
  float epsilon_;
};

}  // namespace

NormConfig NormConfig::take(Config& config, bool adds_one, double default_epsilon) {
  // It becomes an f32, and stays well inside that range.
  const auto epsilon =
      static_cast<float>(config.positive_within("rms_norm_eps", 1e-30, 1e30, default_epsilon));
  config.means("rms_norm_eps", epsilon);
  return {epsilon, adds_one};
}

std::unique_ptr<Connection> pre_norm(const Scope& module, const NormConfig& config) {
  return std::make_unique<PreNorm>(module, config);
}

}  // namespace samebits
