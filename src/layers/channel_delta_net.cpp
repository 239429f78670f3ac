#include "layers/channel_delta_net.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kSize = kDeltaHeadSize;

// As in the published FP8 checkpoint, none of its matrices is quantized.
class ChannelLayer final : public Sublayer {
 public:
  ChannelLayer(const Scope& module, const ChannelDeltaNetConfig& config) : config_(config) {
    const WeightLoader& weights = module.weights;
    const Shares shares = weights.ranks.shares(config.heads);
    const Shares columns = shares * kSize;
    heads_ = shares.held();
    const std::int64_t heads = heads_.count;
    const auto whole = [&](const char* name, std::int64_t outputs) {
      return WeightLoader::Module{.name = module.name(name), .outputs = outputs, .as_stored = true};
    };
    const auto held = [&](const char* name) {
      return WeightLoader::Module::held(module.name(name), columns, /*stays_as_stored=*/true);
    };
    std::vector inputs{held("q_proj"), held("k_proj"), held("v_proj")};
    if (weights.holds(module.name("qkv_proj"))) {
      inputs = {whole("qkv_proj", 3 * columns.total())};
      for (int third = 0; third < 3 && columns.is_divided(); ++third)
        inputs[0].only.push_back({third * columns.total() + columns.held().first, width()});
    }
    inputs.insert(inputs.end(),
                  {whole("f_a_proj", kSize), whole("g_a_proj", kSize), whole("b_proj", config.heads)});
    in_ = weights.local(inputs, module.sizes.hidden);
    to_decays_ = weights.local({held("f_b_proj")}, kSize);
    to_gates_ = weights.local({held("g_b_proj")}, kSize);
    conv_ = weights
                .joined_in_f32({module.name("q_conv1d.weight"), module.name("k_conv1d.weight"),
                                module.name("v_conv1d.weight")},
                               {columns.total(), 1, kConvTaps}, columns.held())
                .reshape({3 * width(), kConvTaps});
    a_log_ = weights.joined_in_f32({module.name("A_log")}, {config.heads}, heads_);
    dt_bias_ = weights.joined_in_f32({module.name("dt_bias")}, {columns.total()}, columns.held());
    norm_ = weights.vector(module.name("o_norm.weight"), {kSize});
    out_ = weights.linear({whole("o_proj", module.sizes.hidden)}, columns);

    Layout& layout = module.layout();
    matrices_ = layout.cache(module.name("matrices"), DType::f32, [=](const CacheShape& cache) {
      return delta_matrices_shape(cache.states, heads);
    });
    history_ = layout.cache(module.name("history"), weights.dtype(), [=](const CacheShape& cache) {
      return channel_history_shape(cache.states, heads, cache.max_drafts);
    });
    layout.work(module.prefix, {static_cast<double>(width() * kSize) / Work::kRecurrenceRate});

    Layout::Scratch scratch(layout);
    projected_ = scratch.take(weights.dtype(), in_.outputs());
    decays_ = scratch.take(weights.dtype(), width());
    gates_ = scratch.take(weights.dtype(), width());
    mixed_ = scratch.take(weights.dtype(), columns.total());
  }

  [[nodiscard]] InputForms reads() const override { return in_.reads(); }

  void run(const Forward& pass, const Input& x, const Output& out) const override {
    const Batch& batch = pass.batch;
    const TensorView projected = pass[projected_];
    const TensorView low_ranks = columns_from(projected, 3 * width());
    in_.multiply(pass.execute, x, projected);
    to_decays_.apply(pass, low_ranks.slice(1, 0, kSize), pass[decays_]);
    to_gates_.apply(pass, low_ranks.slice(1, kSize, kSize), pass[gates_]);
    const GatedDeltaNet net{projected.slice(1, 0, 3 * width()),
                            pass[gates_],
                            pass[decays_],
                            heads_.columns_of(columns_from(low_ranks, 2 * kSize)),
                            conv_,
                            a_log_,
                            dt_bias_,
                            norm_,
                            batch.qo_indptr,
                            batch.positions,
                            batch.states,
                            batch.settled_before,
                            batch.settled_after,
                            pass[matrices_],
                            pass[history_],
                            {},
                            NormGate::sigmoid,
                            config_.epsilon};
    out_.apply_after(pass, ChannelDeltaNet{net, config_.least_log_decay}, pass[mixed_], out);
  }

 private:
  [[nodiscard]] std::int64_t width() const { return heads_.count * kSize; }

  ChannelDeltaNetConfig config_;
  Share heads_;  // Those that this rank holds.
  Linear in_;    // Queries, keys and values, the low-rank forms of the decays and of the gates, and b.
  Linear to_decays_;
  Linear to_gates_;
  TensorView conv_;
  TensorView a_log_;
  TensorView dt_bias_;
  TensorView norm_;
  Linear out_;
  CacheHandle matrices_;
  CacheHandle history_;
  ScratchHandle projected_;
  ScratchHandle decays_;
  ScratchHandle gates_;
  ScratchHandle mixed_;
};

}  // namespace

// transformers keeps these options beside their section.
ChannelDeltaNetConfig ChannelDeltaNetConfig::take(Config& config, float epsilon) {
  Config net = config.section("linear_attn_config");
  net.adopt("head_dim", config, "linear_head_dim");
  net.adopt("num_heads", config, "linear_num_heads");
  net.adopt("short_conv_kernel_size", config, "linear_conv_kernel_dim");
  net.adopt("gate_lower_bound", config, "linear_lower_bound");
  net.allow_only("head_dim", kSize);
  net.allow_only("short_conv_kernel_size", kConvTaps);
  net.allow_only("safe_gate", true);
  net.drop({"kda_layers", "full_attn_layers"});  // They repeat layer_types.
  const Json bound = net.has("gate_lower_bound") ? net.take("gate_lower_bound") : Json(-5);
  if (!bound.is_number() || bound < ChannelDeltaNet::kLowest || bound > -1e-30)
    net.refuse_option("gate_lower_bound", fmt::format("must be from {} to below 0, not {}",
                                                      ChannelDeltaNet::kLowest, brief(bound)));
  net.means("gate_lower_bound", bound.get<float>());
  const std::int64_t heads = net.size_at_most("num_heads", 1024, 64);
  net.refuse_untaken();
  return {heads, bound.get<float>(), epsilon};
}

std::unique_ptr<Sublayer> channel_delta_net(const Scope& module, const ChannelDeltaNetConfig& config) {
  return std::make_unique<ChannelLayer>(module, config);
}

}  // namespace samebits
