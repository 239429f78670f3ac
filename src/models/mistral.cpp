// Mistral: Llama with a sliding window.
#include "layers/attention.hpp"
#include "layers/mlp.hpp"
#include "models/architecture.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  AttentionConfig self_attention = AttentionConfig::take(config, sizes, {.kv_heads = 8});
  const MlpConfig feed_forward = MlpConfig::take(config);
  self_attention.take_window(config, sizes);

  Blueprint blueprint{.sizes = sizes};
  blueprint.layer = [=](const Scope& at, std::int64_t /*index*/) {
    Layer layer;
    layer.add({pre_norm(at / "input_layernorm", norm), grouped_attention(at / "self_attn", self_attention)});
    layer.add({pre_norm(at / "post_attention_layernorm", norm), mlp(at / "mlp", feed_forward)});
    return layer;
  };
  blueprint.before_head = [=](const Scope& model) { return pre_norm(model / "norm", norm); };
  return blueprint;
}

}  // namespace

Architecture mistral() { return {.class_stem = "Mistral", .default_context = 131072, .read = read}; }

}  // namespace samebits::architectures
