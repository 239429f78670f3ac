// Mistral, where its window spans the whole context.
#include "layers/attention.hpp"
#include "layers/mlp.hpp"
#include "models/architecture.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  const AttentionConfig self_attention = AttentionConfig::take(config, sizes, {.kv_heads = 8});
  const MlpConfig feed_forward = MlpConfig::take(config);
  // To transformers, null means no window, but an absent option means one of 4,096 tokens.
  if (!config.is_null("sliding_window") && config.size("sliding_window", 4096) < sizes.context_limit)
    config.refuse_option("sliding_window",
                         "must be null or span the context: sliding windows are not supported");
  config.means("sliding_window", nullptr);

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

Architecture mistral() { return {.class_stem = "Mistral", .default_context = 131072, .read = read}; }

}  // namespace samebits::architectures
