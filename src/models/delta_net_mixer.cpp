#include "models/mixer.hpp"
#include "models/weight_loader.hpp"
#include "samebits/deltanet.hpp"

namespace samebits {
namespace {

static_assert(DeltaNetConfig::kHeadSize == kDeltaHeadSize && DeltaNetConfig::kTaps == kConvTaps);

class DeltaNetMixer final : public Mixer {
 public:
  DeltaNetMixer(WeightLoader& loader, const std::string& module, const DecoderConfig& config,
                std::int64_t layer)
      : layer_(layer),
        channels_(config.delta_net.channels()),
        heads_(config.delta_net.value_heads),
        gate_(config.delta_net.sigmoid_gate ? NormGate::sigmoid : NormGate::silu),
        epsilon_(config.norm_epsilon),
        in_(loader.linear({{module + ".in_proj_qkv", channels_},
                           {module + ".in_proj_z", value_size()},
                           {.name = module + ".in_proj_b", .outputs = heads_, .as_stored = true},
                           {.name = module + ".in_proj_a", .outputs = heads_, .as_stored = true}},
                          config.hidden)),
        conv_(loader.small(module + ".conv1d.weight", {channels_, 1, kConvTaps})
                  .reshape({channels_, kConvTaps})),
        a_log_(loader.small(module + ".A_log", {heads_})),
        dt_bias_(loader.small(module + ".dt_bias", {heads_})),
        norm_(loader.small(module + ".norm.weight", {kDeltaHeadSize})),
        out_(loader.linear({{module + ".out_proj", config.hidden}}, value_size())) {}

  [[nodiscard]] Needs needs(Scratch scratch, DType dtype) const override {
    take_buffers(scratch, dtype);
    return Needs::of(scratch, {&in_, &out_});
  }

  [[nodiscard]] InputForms reads() const override { return in_.reads(); }

  void apply(Executor& execute, const Batch& batch, const ModelCache& cache,
             const Activations& x) const override {
    Scratch scratch = x.scratch();
    const auto [projected, mixed] = take_buffers(scratch, x.normed.dtype);
    GatedOutput output{.normed_dtype = mixed.dtype, .ue8m0 = out_.ue8m0};
    // It is one projection, so it reads one form.
    if (out_.has_fp8()) {
      output.q = x.fp8.values(mixed);
      output.scale = x.fp8.scales(mixed);
    } else {
      output.out = mixed;
    }
    const std::int64_t b_column = channels_ + value_size();

    in_.multiply(execute, x.normed, projected, x.fp8);
    execute(GatedDeltaNet{.qkv = projected.slice(1, 0, channels_),
                          .z = projected.slice(1, channels_, value_size()),
                          .a = projected.slice(1, b_column + heads_, heads_),
                          .b = projected.slice(1, b_column, heads_),
                          .conv_weight = conv_,
                          .a_log = a_log_,
                          .dt_bias = dt_bias_,
                          .norm_weight = norm_,
                          .qo_indptr = batch.qo_indptr,
                          .positions = batch.positions,
                          .states = batch.states,
                          .settled_before = batch.settled_before,
                          .settled_after = batch.settled_after,
                          .matrices = cache.layers[layer_].delta_matrices,
                          .history = cache.layers[layer_].delta_history,
                          .output = output,
                          .gate = gate_,
                          .epsilon = epsilon_});
    out_.multiply(execute, mixed, x.delta, x.fp8);
  }

 private:
  struct Buffers {
    TensorView projected;
    TensorView mixed;
  };

  [[nodiscard]] std::int64_t value_size() const { return heads_ * kDeltaHeadSize; }

  Buffers take_buffers(Scratch& scratch, DType dtype) const {
    return {.projected = scratch.take(dtype, channels_ + value_size() + 2 * heads_),
            .mixed = scratch.take(dtype, value_size())};
  }

  std::int64_t layer_;
  std::int64_t channels_;
  std::int64_t heads_;
  NormGate gate_;
  float epsilon_;
  Linear in_;
  TensorView conv_;
  TensorView a_log_;
  TensorView dt_bias_;
  TensorView norm_;
  Linear out_;
};

}  // namespace

std::unique_ptr<Mixer> load_delta_net(WeightLoader& loader, const std::string& module,
                                      const DecoderConfig& config, std::int64_t layer) {
  return std::make_unique<DeltaNetMixer>(loader, module, config, layer);
}

}  // namespace samebits
