// Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.
#include "models/architecture.hpp"
#include "models/shared/layer_lists.hpp"
#include "models/shared/qwen.hpp"

namespace samebits::architectures {
namespace {

// It gives `attention` their window.
std::set<std::int64_t> take_sliding_layers(Config& config, const ModelSizes& sizes,
                                           AttentionConfig& attention) {
  if (config.one_of("use_sliding_window", {false, true}, false) == false) {
    qwen::take_windows(config);
    return {};
  }
  attention.take_window(config, sizes);
  const std::int64_t first = config.count("max_window_layers", 28);
  const std::set<std::int64_t> layers =
      take_layers_of_kind(config, sizes, "layer_types", "sliding_attention", {"full_attention"})
          .value_or(layers_where(sizes, [&](std::int64_t layer) { return layer >= first; }));
  config.means("sliding_layers", layers, {"max_window_layers"});
  return layers;
}

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  AttentionConfig self_attention = AttentionConfig::take(config, sizes, {});
  self_attention.qkv_bias = true;
  AttentionConfig sliding = self_attention;
  const std::set<std::int64_t> sliding_layers = take_sliding_layers(config, sizes, sliding);
  const MlpConfig feed_forward = MlpConfig::take(config);

  Blueprint blueprint{.sizes = sizes};
  blueprint.layer = [=](const Scope& at, std::int64_t index) {
    Layer layer;
    layer.add(
        {pre_norm(at / "input_layernorm", norm),
         grouped_attention(at / "self_attn", sliding_layers.contains(index) ? sliding : self_attention)});
    layer.add({pre_norm(at / "post_attention_layernorm", norm), mlp(at / "mlp", feed_forward)});
    return layer;
  };
  blueprint.before_head = [=](const Scope& model) { return pre_norm(model / "norm", norm); };
  return blueprint;
}

}  // namespace

Architecture qwen2() { return {.class_stem = "Qwen2", .default_context = 32768, .read = read}; }

}  // namespace samebits::architectures
