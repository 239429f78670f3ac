// Llama, and relatives such as SmolLM2.
#include "layers/attention.hpp"
#include "layers/mlp.hpp"
#include "models/architecture.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  AttentionConfig self_attention = AttentionConfig::take(config, sizes, {});
  self_attention.qkv_bias = self_attention.out_bias = config.flag("attention_bias", false);
  MlpConfig feed_forward = MlpConfig::take(config);
  feed_forward.has_bias = config.flag("mlp_bias", false);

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

Architecture llama() { return {.class_stem = "Llama", .default_context = 2048, .read = read}; }

}  // namespace samebits::architectures
