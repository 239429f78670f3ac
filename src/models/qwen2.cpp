// Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.
#include "models/architecture.hpp"
#include "models/shared/qwen.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  qwen::take_windows(config);
  AttentionConfig self_attention = AttentionConfig::take(config, sizes, {});
  self_attention.qkv_bias = true;
  const MlpConfig feed_forward = MlpConfig::take(config);

  Blueprint blueprint{.sizes = sizes};
  blueprint.layer = [=](const Scope& at, std::int64_t /*index*/) {
    Layer layer;
    layer.add({pre_norm(at / "input_layernorm", norm), attention(at / "self_attn", self_attention)});
    layer.add({pre_norm(at / "post_attention_layernorm", norm), mlp(at / "mlp", feed_forward)});
    return layer;
  };
  blueprint.before_head = [=](const Scope& model) { return pre_norm(model / "norm", norm); };
  return blueprint;
}

}  // namespace

Architecture qwen2() { return {.class_stem = "Qwen2", .default_context = 32768, .read = read}; }

}  // namespace samebits::architectures
