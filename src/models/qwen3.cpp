// Qwen3: Llama with norms of queries and keys.
#include "models/architecture.hpp"
#include "models/shared/qwen.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  const AttentionConfig self_attention = qwen::take_normed_attention(config, sizes, norm, {.head_size = 128});
  const MlpConfig feed_forward = MlpConfig::take(config);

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

Architecture qwen3() { return {.class_stem = "Qwen3", .default_context = 32768, .read = read}; }

}  // namespace samebits::architectures
