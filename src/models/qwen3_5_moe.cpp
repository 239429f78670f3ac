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

  const auto load_layer = [=](const Scope& at, bool has_delta_net) {
    Layer layer;
    layer.add({pre_norm(at / "input_layernorm", norm),
               has_delta_net ? delta_net(at / "linear_attn", linear_attention)
                             : grouped_attention(at / "self_attn", self_attention)});
    layer.add({pre_norm(at / "post_attention_layernorm", norm), experts(at / "mlp", feed_forward)});
    return layer;
  };

  Blueprint blueprint{.sizes = sizes};
  blueprint.layer = [=](const Scope& at, std::int64_t index) {
    return load_layer(at, delta_layers.contains(index));
  };
  blueprint.before_head = [=](const Scope& model) { return pre_norm(model / "norm", norm); };
  blueprint.draft_head = [=](const Scope& head) { return qwen::draft_head(head, norm, load_layer); };
  return blueprint;
}

}  // namespace

Architecture qwen3_5_moe() {
  return {.class_stem = "Qwen3_5Moe", .default_context = 32768, .multimodal = true, .read = read};
}

}  // namespace samebits::architectures
