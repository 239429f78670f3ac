#include "models/shared/deepseek.hpp"

#include <fmt/core.h>

namespace samebits::deepseek {

FeedForward FeedForward::take(Config& config, const ModelSizes& sizes,
                              const ExpertsConfig::BiasedRouter& defaults) {
  config.allow_only("moe_layer_freq", 1);
  config.drop(
      {"num_nextn_predict_layers", "num_mtp_layers"});  // The tensors say whether there is a draft head.
  const std::int64_t first_sparse = config.count("first_k_dense_replace", 3);
  const auto leading = layers_where(sizes, [&](std::int64_t layer) { return layer < first_sparse; });

  FeedForward layers{
      take_layers_of_kind(config, sizes, "mlp_layer_types", "dense", {"sparse"}).value_or(leading)};
  config.means("dense_layers", layers.dense_layers, {"first_k_dense_replace"});
  if (!layers.dense_layers.empty()) layers.dense = MlpConfig::take(config);
  config.drop({"intermediate_size"});
  layers.sparse = ExpertsConfig::take_biased(config, defaults);
  return layers;
}

std::unique_ptr<Sublayer> FeedForward::load(const Scope& module, std::int64_t layer) const {
  return dense_layers.contains(layer) ? mlp(module, dense) : experts(module, sparse);
}

void take_indexer(Config& config, const ModelSizes& sizes, LatentAttentionConfig& attention,
                  std::int64_t default_heads, bool interleaved_by_default) {
  if (attention.query_rank == 0) config.refuse_option("q_lora_rank", "is null, but the indexer needs one");
  take_layers_of_kind(config, sizes, "layer_types", "deepseek_sparse_attention", {"indexed_attention"});
  attention.indexer = TokenIndexerConfig::take(config, sizes, {default_heads, 2048, interleaved_by_default});
}

Blueprint blueprint(const ModelSizes& sizes, const NormConfig& norm, const LatentAttentionConfig& attention,
                    const FeedForward& feed_forward, const std::set<std::int64_t>& sharing_layers) {
  Blueprint model{.sizes = sizes, .names = {.draft_heads = ""}};
  model.layer = [=](const Scope& at, std::int64_t index) {
    ListSource lists{index, !sharing_layers.contains(index)};
    while (sharing_layers.contains(lists.layer)) --lists.layer;

    Layer layer;
    layer.add({pre_norm(at / "input_layernorm", norm), latent_attention(at / "self_attn", attention, lists)});
    layer.add({pre_norm(at / "post_attention_layernorm", norm), feed_forward.load(at / "mlp", index)});
    return layer;
  };
  model.before_head = [=](const Scope& at) { return pre_norm(at / "norm", norm); };
  model.draft_head = [=, load_layer = model.layer](const Scope& head) {
    return DraftHead{join_side_by_side(head, {"enorm", "hnorm", "eh_proj"}, norm),
                     load_layer(head, sizes.layers), pre_norm(head / "shared_head.norm", norm)};
  };
  return model;
}

}  // namespace samebits::deepseek
