// GLM-5.3-Flash: delta nets with a decay for each channel, sparse latent attention without RoPE, and mHC.
#include "layers/channel_delta_net.hpp"
#include "layers/hyper_connection.hpp"
#include "layers/manifold_connection.hpp"
#include "models/architecture.hpp"
#include "models/shared/deepseek.hpp"

namespace samebits::architectures {
namespace {

std::set<std::int64_t> take_delta_layers(Config& config, const ModelSizes& sizes) {
  const std::set<std::int64_t> layers =
      take_layers_of_kind(config, sizes, "layer_types", "linear_attention",
                          {"deepseek_sparse_attention", "full_attention", "indexed_attention"})
          .value_or(layers_where(sizes, [](std::int64_t layer) { return layer % 4 != 3; }));
  config.means("linear_attention_layers", layers);
  return layers;
}

LatentAttentionConfig take_attention(Config& config, ModelSizes& sizes, const NormConfig& norm) {
  config.allow_only("mla_use_nope", true);
  config.drop({"rope_parameters", "rope_scaling", "rope_theta", "index_share_for_mtp_iteration"});
  auto attention = LatentAttentionConfig::take(
      config, sizes, norm,
      {.heads = 64, .query_rank = 1536, .plain_size = 256, .value_size = 256, .rotary_size = 0});
  deepseek::take_indexer(config, sizes, attention, 32, /*interleaved_by_default=*/true);
  attention.indexer->take_pooling(config);
  take_layers_of_kind(config, sizes, "indexer_types", "full", {});
  return attention;
}

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config, /*adds_one=*/false, 1e-5);
  const std::set<std::int64_t> delta_layers = take_delta_layers(config, sizes);
  const auto linear_attention = ChannelDeltaNetConfig::take(config, norm.epsilon);
  const LatentAttentionConfig self_attention = take_attention(config, sizes, norm);
  auto feed_forward = deepseek::FeedForward::take(config, sizes, {.scale = 2.5F});
  feed_forward.dense.activation = feed_forward.sparse.activation = take_limited_swiglu(config);
  config.allow_only("mhc", true);
  const ManifoldConfig mixing = ManifoldConfig::take(config, sizes, norm);

  // Its draft head is GLM-5's, with one stream.
  Blueprint blueprint = deepseek::blueprint(sizes, norm, self_attention, feed_forward);
  blueprint.embed = embed_into_streams;
  blueprint.layer = [=](const Scope& at, std::int64_t index) {
    Layer layer;
    layer.add({manifold_connection(at, "hc_attn", "input_layernorm", mixing),
               delta_layers.contains(index) ? channel_delta_net(at / "self_attn", linear_attention)
                                            : latent_attention(at / "self_attn", self_attention, {index})});
    layer.add({manifold_connection(at, "hc_ffn", "post_attention_layernorm", mixing),
               feed_forward.load(at / "mlp", index)});
    return layer;
  };
  blueprint.before_head = [=](const Scope& model) { return last_manifold_connection(model, "", mixing); };
  return blueprint;
}

}  // namespace

Architecture glm5_next() {
  return {.class_stem = "Glm5Next", .default_context = 1048576, .multimodal = true, .read = read};
}

}  // namespace samebits::architectures
