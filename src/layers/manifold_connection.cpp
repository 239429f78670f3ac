#include "layers/manifold_connection.hpp"

#include "ops/hyper/manifold/op.hpp"

namespace samebits {
namespace {

class ManifoldConnection final : public Connection {
 public:
  ManifoldConnection(const Scope& module, std::string_view stem, std::int64_t logits, std::string_view norm,
                     const ManifoldConfig& config)
      : config_(config),
        norm_(module.weights.vector((module / norm).name("weight"), {module.sizes.hidden})),
        gates_(module.layout().columns("gates", "", DType::f32, ManifoldMix::kGates)),
        mixed_(Layout::Scratch(module.layout()).take(DType::f32, module.sizes.hidden)) {
    if (stem.empty()) return;
    const auto load = [&](const char* ending, const Dims& shape) {
      return module.weights.in_f32(module.name(stem) + ending, shape);
    };
    weights_ = {load("_fn", {logits, kHyperStreams * module.sizes.hidden}), load("_base", {logits}),
                load("_scale", {logits == kHyperStreams ? 1 : 3})};
  }

  void run(const Forward& pass, const Input& next) const override {
    pass.execute(ManifoldMix{pass.streams(), pass[gates_], pass[mixed_], pass.pending, weights_,
                             config_.norm.epsilon, config_.epsilon, config_.rounds});
    produce(pass.execute, RmsNorm{.x = pass[mixed_], .weight = norm_, .epsilon = config_.norm.epsilon}, next);
  }

 private:
  ManifoldConfig config_;
  TensorView norm_;
  std::optional<ManifoldWeights> weights_;
  ColumnsHandle gates_;
  ScratchHandle mixed_;
};

}  // namespace

ManifoldConfig ManifoldConfig::take(Config& config, ModelSizes& sizes, const NormConfig& norm) {
  config.allow_only("hc_mult", kHyperStreams);
  if (sizes.hidden % 8 != 0)
    config.refuse_option("hidden_size", fmt::format("must be a multiple of 8, not {}", sizes.hidden));
  sizes.streams = kHyperStreams;
  return {norm, static_cast<float>(config.positive_within("hc_eps", 1e-30, 1, 1e-6)),
          static_cast<int>(config.size_at_most("hc_sinkhorn_iters", ManifoldMix::kMaxRounds, 20))};
}

std::unique_ptr<Connection> manifold_connection(const Scope& layer, std::string_view stem,
                                                std::string_view norm, const ManifoldConfig& config) {
  return std::make_unique<ManifoldConnection>(layer, stem, manifold::kLogits, norm, config);
}

std::unique_ptr<Connection> last_manifold_connection(const Scope& model, std::string_view stem,
                                                     const ManifoldConfig& config) {
  return std::make_unique<ManifoldConnection>(model, stem, kHyperStreams, "norm", config);
}

}  // namespace samebits
