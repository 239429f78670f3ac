// Qwen2 with experts, and a shared one.
#include "models/architecture.hpp"
#include "models/shared/qwen.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  qwen::take_windows(config);
  AttentionConfig self_attention = AttentionConfig::take(config, sizes, {});
  self_attention.qkv_bias = config.flag("qkv_bias", true);
  qwen::FeedForward feed_forward = qwen::FeedForward::take(config, sizes);
  feed_forward.sparse.shared_intermediate = config.size("shared_expert_intermediate_size");

  Blueprint blueprint{.sizes = sizes};
  blueprint.layer = [=](const Scope& at, std::int64_t index) {
    Layer layer;
    layer.add({pre_norm(at / "input_layernorm", norm), grouped_attention(at / "self_attn", self_attention)});
    layer.add({pre_norm(at / "post_attention_layernorm", norm), feed_forward.load(at / "mlp", index)});
    return layer;
  };
  blueprint.before_head = [=](const Scope& model) { return pre_norm(model / "norm", norm); };
  return blueprint;
}

}  // namespace

Architecture qwen2_moe() { return {.class_stem = "Qwen2Moe", .default_context = 32768, .read = read}; }

}  // namespace samebits::architectures
