// Qwen3.5 with experts, and a shared one.
#include "layers/delta_net.hpp"
#include "models/architecture.hpp"
#include "models/shared/qwen.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config, /*adds_one=*/true);
  const auto delta_layers = qwen::take_delta_layers(config, sizes, {"full_attention"});
  const AttentionConfig self_attention = qwen::take_gated_attention(config, sizes, norm, 0.25);
  const DeltaNetConfig linear_attention = DeltaNetConfig::take(config, norm.epsilon);
  config.one_of("output_gate_type", {"silu", "swish"}, "silu");
  config.allow_only("norm_topk_prob", true);
  const ExpertsConfig feed_forward = qwen::take_hybrid_experts(config);

  Blueprint blueprint{.sizes = sizes};
  blueprint.layer = [=](const Scope& at, std::int64_t index) {
    Layer layer;
    layer.add({pre_norm(at / "input_layernorm", norm), delta_layers.contains(index)
                                                           ? delta_net(at / "linear_attn", linear_attention)
                                                           : attention(at / "self_attn", self_attention)});
    layer.add({pre_norm(at / "post_attention_layernorm", norm), experts(at / "mlp", feed_forward)});
    return layer;
  };
  blueprint.before_head = [=](const Scope& model) { return pre_norm(model / "norm", norm); };
  return blueprint;
}

}  // namespace

Architecture qwen3_5_moe() {
  return {.class_stem = "Qwen3_5Moe", .default_context = 32768, .multimodal = true, .read = read};
}

}  // namespace samebits::architectures
