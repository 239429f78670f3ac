#include "models/connection.hpp"
#include "models/weight_loader.hpp"
#include "samebits/fused.hpp"
#include "samebits/norm.hpp"

namespace samebits {
namespace {

class PreNorm final : public Connection {
 public:
  PreNorm(WeightLoader& loader, const std::string& module, const DecoderConfig& config)
      : weight_(loader.norm(module, config.hidden, config.norms_add_one)), epsilon_(config.norm_epsilon) {}

  [[nodiscard]] Needs needs(Scratch /*scratch*/, DType /*dtype*/) const override { return {}; }

  void apply(Executor& execute, const Activations& x, const std::optional<TensorView>& delta,
             InputForms forms) const override {
    if (!forms.fp8) {
      return execute(
          RmsNorm{.x = x.residual, .weight = weight_, .out = x.normed, .delta = delta, .epsilon = epsilon_});
    }
    execute(RmsNormQuantize{.x = x.residual,
                            .weight = weight_,
                            .q = x.fp8.values(x.normed),
                            .scale = x.fp8.scales(x.normed),
                            .delta = delta,
                            .out = forms.plain ? std::optional(x.normed) : std::nullopt,
                            .normed_dtype = x.normed.dtype,
                            .epsilon = epsilon_,
                            .ue8m0 = forms.ue8m0});
  }

 private:
  TensorView weight_;
  float epsilon_;
};

}  // namespace

std::unique_ptr<Connection> load_pre_norm(WeightLoader& loader, const std::string& module,
                                          const DecoderConfig& config) {
  return std::make_unique<PreNorm>(loader, module, config);
}

}  // namespace samebits
