// Qwen3 with experts.
#include "models/architecture.hpp"
#include "models/shared/qwen.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  const AttentionConfig self_attention = qwen::take_normed_attention(config, sizes, norm, {});
  const qwen::FeedForward feed_forward = qwen::FeedForward::take(config, sizes);
  // Some configs spell out what the architecture fixes.
  config.allow_only("shared_expert_intermediate_size", 0);
  config.allow_only("use_qk_norm", true);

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

Architecture qwen3_moe() { return {.class_stem = "Qwen3Moe", .default_context = 32768, .read = read}; }

}  // namespace samebits::architectures
