#include "layers/window_attention.hpp"

#include <algorithm>
#include <cmath>

#include "layers/caches.hpp"
#include "layers/rope.hpp"
#include "ops/attention/heads/op.hpp"
#include "ops/attention/window/op.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kKeySize = WindowAttentionConfig::kKeySize;
constexpr std::int64_t kValueSize = WindowAttentionConfig::kValueSize;

class WindowLayer final : public Sublayer {
 public:
  WindowLayer(const Scope& module, const WindowAttentionConfig& config) : config_(config) {
    const WeightLoader& weights = module.weights;
    const Shares heads = load_projections(module);
    const std::int64_t token_size = config_.kv_heads * (kKeySize + kValueSize);
    if (config.has_sinks)
      sinks_ = weights.joined_in_f32({module.name("attention_sink_bias")}, {config.heads}, heads.held());
    // As in the published FP8 checkpoints, it is not quantized.
    out_ =
        weights.linear({{.name = module.name("o_proj"), .outputs = module.sizes.hidden, .as_stored = true}},
                       heads * kValueSize);

    const double per_key =
        static_cast<double>(config_.heads * (kKeySize + kValueSize)) / Work::kGatheringRate;
    if (config.window > 0) {
      ring_ = {module, weights.dtype(), token_size, config.window - 1};
      module.layout().work(module.prefix, {.per_row = static_cast<double>(config.window) * per_key});
    } else {
      keys_ = {module, "keys", config_.kv_heads, kKeySize};
      values_ = {module, "values", config_.kv_heads, kValueSize};
      module.layout().work(module.prefix, {.per_pair = per_key});
    }
    rope_table_ = declare_rope_table(module.layout(), config.rope);

    Layout::Scratch scratch(module.layout());
    projected_ = scratch.take(weights.dtype(), std::max(in_.outputs(), out_.inputs.total()));
    queries_ = scratch.take(weights.dtype(), query_size());
    tokens_ = scratch.take(weights.dtype(), token_size);
  }

  [[nodiscard]] InputForms reads() const override { return in_.reads(); }
  [[nodiscard]] bool can_add() const override { return out_.can_add(); }

  void run(const Forward& pass, const Input& x, const Output& out) const override {
    const Batch& batch = pass.batch;
    const TensorView projected = pass[projected_];
    const TensorView q = heads_of(pass[queries_], 0, config_.heads, kKeySize);
    const TensorView k = heads_of(pass[tokens_], 0, config_.kv_heads, kKeySize);
    const TensorView v = heads_of(pass[tokens_], config_.kv_heads * kKeySize, config_.kv_heads, kValueSize);
    in_.multiply(pass.execute, x, projected.slice(1, 0, in_.outputs()));
    pass.execute(RopeShards{projected.slice(1, first_column_, fused_size()), batch.positions,
                            pass[rope_table_], q, k, v, config_.shards});

    WindowAttention attend{.q = q,
                           .out = heads_of(projected, out_.inputs.held().first, config_.heads, kValueSize),
                           .window = config_.window,
                           .max_kv_length = batch.max_kv_length,
                           .scale = static_cast<float>(1 / std::sqrt(double{kKeySize})),
                           .gain = config_.value_scale,
                           .sinks = sinks_};
    if (config_.window > 0) {
      attend.recent = ring_.with(pass, pass[tokens_]);
    } else {
      pass.execute(HeadWrite{k, batch.slots, keys_.in(pass)});
      pass.execute(HeadWrite{v, batch.slots, values_.in(pass)});
      attend.paged = PagedKeys{keys_.in(pass), values_.in(pass), batch.places(), pass.page_size()};
    }
    pass.execute(attend);
    if (attend.recent) pass.execute(KeepRecent{*attend.recent});
    out_.apply(pass, projected.slice(1, 0, out_.inputs.total()), out);
  }

 private:
  // A rank holds whole shards, or else whole KV heads with their query heads. Returns the latter's shares.
  Shares load_projections(const Scope& module) {
    using Module = WeightLoader::Module;
    const WeightLoader& weights = module.weights;
    const bool is_fused = weights.holds(module.name("qkv_proj"));
    const Shares shards = weights.ranks.shares(config_.shards);
    const Shares kv_heads =
        is_fused ? shards * (config_.kv_heads / config_.shards) : weights.heads(config_.kv_heads, kKeySize);
    Shares heads = kv_heads * (config_.heads / config_.kv_heads);
    std::vector inputs{Module::held(module.name("q_proj"), heads * kKeySize),
                       Module::held(module.name("k_proj"), kv_heads * kKeySize),
                       Module::held(module.name("v_proj"), kv_heads * kValueSize)};
    if (is_fused) {
      inputs = {Module::held(module.name("qkv_proj"), shards * (fused_size() / config_.shards))};
      inputs[0].shards = config_.shards;
    }
    in_ = weights.local(inputs, module.sizes.hidden);
    config_.heads = heads.held().count;
    config_.kv_heads = kv_heads.held().count;
    config_.shards = is_fused ? shards.held().count : 1;
    if (in_.outputs() > fused_size()) first_column_ = inputs[0].only[0].first % Shares::kBlock;
    return heads;
  }

  [[nodiscard]] std::int64_t query_size() const { return config_.heads * kKeySize; }
  [[nodiscard]] std::int64_t fused_size() const {
    return query_size() + config_.kv_heads * (kKeySize + kValueSize);
  }

  WindowAttentionConfig config_;  // With what this rank holds.
  Linear in_;
  std::int64_t first_column_ = 0;  // Its shards may start inside a block, all of which it then computes.
  std::optional<TensorView> sinks_;
  Linear out_;
  Ring ring_;
  HeadCache keys_;
  HeadCache values_;
  CacheHandle rope_table_;
  ScratchHandle projected_;  // Later it holds attention's output.
  ScratchHandle queries_;
  ScratchHandle tokens_;  // Keys, and then values.
};

}  // namespace

std::unique_ptr<Sublayer> window_attention(const Scope& module, const WindowAttentionConfig& config) {
  return std::make_unique<WindowLayer>(module, config);
}

}  // namespace samebits
