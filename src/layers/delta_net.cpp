#include "layers/delta_net.hpp"

#include <fmt/core.h>

namespace samebits {
namespace {

class DeltaNet final : public Sublayer {
 public:
  DeltaNet(const Scope& module, const DeltaNetConfig& config) : config_(config) {
    const WeightLoader& weights = module.weights;
    // A rank holds whole key heads, with their value heads.
    const Shares key_heads = weights.ranks.shares(config.key_heads);
    const Shares value_heads = key_heads * (config.value_heads / config.key_heads);
    const Shares keys = key_heads * kDeltaHeadSize;
    const Shares values = value_heads * kDeltaHeadSize;
    const std::int64_t all_channels = channels();
    std::vector<Share> runs{{0, all_channels}};
    if (keys.is_divided()) {
      runs = {keys.held(),
              {keys.total() + keys.held().first, keys.held().count},
              {2 * keys.total() + values.held().first, values.held().count}};
    }
    value_heads_ = value_heads.held();
    config_.key_heads = key_heads.held().count;
    config_.value_heads = value_heads_.count;
    const std::int64_t heads = config_.value_heads;

    in_ =
        weights.local({{.name = module.name("in_proj_qkv"), .outputs = all_channels, .only = runs},
                       {.name = module.name("in_proj_z"), .outputs = values.total(), .only = {values.held()}},
                       {.name = module.name("in_proj_b"), .outputs = config.value_heads, .as_stored = true},
                       {.name = module.name("in_proj_a"), .outputs = config.value_heads, .as_stored = true}},
                      module.sizes.hidden);
    conv_ = weights.vector_of(module.name("conv1d.weight"), {all_channels, 1, kConvTaps}, runs)
                .reshape({channels(), kConvTaps});
    a_log_ = weights.vector_of(module.name("A_log"), {config.value_heads}, {value_heads_});
    dt_bias_ = weights.vector_of(module.name("dt_bias"), {config.value_heads}, {value_heads_});
    norm_ = weights.vector(module.name("norm.weight"), {kDeltaHeadSize});
    out_ = weights.linear({{module.name("out_proj"), module.sizes.hidden}}, values);

    matrices_ = module.layout().cache(module.name("matrices"), DType::f32, [heads](const CacheShape& cache) {
      return delta_matrices_shape(cache.states, heads);
    });
    history_ = module.layout().cache(
        module.name("history"), weights.dtype(), [own = config_](const CacheShape& cache) {
          return delta_history_shape(cache.states, own.key_heads, own.value_heads, cache.max_drafts);
        });
    module.layout().work(module.prefix,
                         {static_cast<double>(value_size() * kDeltaHeadSize) / Work::kRecurrenceRate});
    Layout::Scratch scratch(module.layout());
    projected_ = scratch.take(weights.dtype(), in_.outputs());
    mixed_ = scratch.take(weights.dtype(), values.total());
  }

  [[nodiscard]] InputForms reads() const override { return in_.reads(); }
  [[nodiscard]] bool can_add() const override { return out_.can_add(); }

  void run(const Forward& pass, const Input& x, const Output& out) const override {
    const Batch& batch = pass.batch;
    const TensorView projected = pass[projected_];
    const TensorView b_and_a = columns_from(projected, channels() + value_size());  // Of all heads.
    in_.multiply(pass.execute, x, projected);
    const GatedDeltaNet mix{.qkv = projected.slice(1, 0, channels()),
                            .z = projected.slice(1, channels(), value_size()),
                            .a = value_heads_.columns_of(columns_from(b_and_a, b_and_a.shape[1] / 2)),
                            .b = value_heads_.columns_of(b_and_a),
                            .conv_weight = conv_,
                            .a_log = a_log_,
                            .dt_bias = dt_bias_,
                            .norm_weight = norm_,
                            .qo_indptr = batch.qo_indptr,
                            .positions = batch.positions,
                            .states = batch.states,
                            .settled_before = batch.settled_before,
                            .settled_after = batch.settled_after,
                            .matrices = pass[matrices_],
                            .history = pass[history_],
                            .gate = config_.gate,
                            .epsilon = config_.epsilon};
    out_.apply_after(pass, mix, pass[mixed_], out);
  }

 private:
  // Queries, keys and values, which pass through the convolution.
  [[nodiscard]] std::int64_t channels() const {
    return 2 * config_.key_heads * kDeltaHeadSize + value_size();
  }
  [[nodiscard]] std::int64_t value_size() const { return config_.value_heads * kDeltaHeadSize; }

  DeltaNetConfig config_;  // With the heads that this rank holds.
  Share value_heads_;
  Linear in_;
  TensorView conv_;
  TensorView a_log_;
  TensorView dt_bias_;
  TensorView norm_;
  Linear out_;
  CacheHandle matrices_;
  CacheHandle history_;
  ScratchHandle projected_;
  ScratchHandle mixed_;
};

}  // namespace

DeltaNetConfig DeltaNetConfig::take(Config& config, float epsilon) {
  const DeltaNetConfig net{config.size("linear_num_key_heads", 16), config.size("linear_num_value_heads", 32),
                           epsilon};
  if (net.value_heads % net.key_heads != 0) {
    config.refuse_option("linear_num_key_heads", fmt::format("= {} does not divide the {} value heads",
                                                             net.key_heads, net.value_heads));
  }
  config.allow_only("linear_key_head_dim", kDeltaHeadSize);
  config.allow_only("linear_value_head_dim", kDeltaHeadSize);
  config.allow_only("linear_conv_kernel_dim", kConvTaps);
  return net;
}

std::unique_ptr<Sublayer> delta_net(const Scope& module, const DeltaNetConfig& config) {
  return std::make_unique<DeltaNet>(module, config);
}

}  // namespace samebits
