#include "models/shared/deepseek.hpp"

#include <fmt/core.h>

namespace samebits::deepseek {

std::optional<std::set<std::int64_t>> take_layers_of_kind(Config& config, const ModelSizes& sizes,
                                                          const std::string& key, const Json& kind,
                                                          const Json& other) {
  const Json kinds = config.take(key);
  if (kinds.is_null()) return std::nullopt;
  if (!kinds.is_array() || std::ssize(kinds) != sizes.layers)
    config.refuse_option(key, fmt::format("must list {} layers, not {}", sizes.layers, brief(kinds)));
  std::set<std::int64_t> found;
  for (std::int64_t layer = 0; layer < sizes.layers; ++layer) {
    if (kinds[layer] == kind) {
      found.insert(layer);
    } else if (kinds[layer] != other) {
      config.refuse_option(key, fmt::format("has {}, which is not supported", brief(kinds[layer])));
    }
  }
  return found;
}

FeedForward FeedForward::take(Config& config, const ModelSizes& sizes,
                              const ExpertsConfig::BiasedRouter& defaults) {
  config.allow_only("moe_layer_freq", 1);
  config.drop(
      {"num_nextn_predict_layers", "num_mtp_layers"});  // The tensors say whether there is a draft head.
  const std::int64_t first_sparse = config.count("first_k_dense_replace", 3);
  std::set<std::int64_t> leading;
  for (std::int64_t layer = 0; layer < std::min(first_sparse, sizes.layers); ++layer) leading.insert(layer);

  FeedForward layers{
      take_layers_of_kind(config, sizes, "mlp_layer_types", "dense", "sparse").value_or(leading)};
  config.means("dense_layers", layers.dense_layers, {"first_k_dense_replace"});
  if (!layers.dense_layers.empty()) layers.dense = MlpConfig::take(config);
  config.drop({"intermediate_size"});
  layers.sparse = ExpertsConfig::take_biased(config, defaults);
  return layers;
}

void take_indexer(Config& config, const ModelSizes& sizes, LatentAttentionConfig& attention,
                  std::int64_t default_heads, bool interleaved_by_default) {
  if (attention.query_rank == 0) config.refuse_option("q_lora_rank", "is null, but the indexer needs one");
  take_layers_of_kind(config, sizes, "layer_types", "deepseek_sparse_attention", "indexed_attention");
  attention.indexer = TokenIndexerConfig::take(config, sizes, default_heads, interleaved_by_default);
}

Blueprint blueprint(const ModelSizes& sizes, const NormConfig& norm, const LatentAttentionConfig& attention,
                    const FeedForward& feed_forward, const std::set<std::int64_t>& sharing_layers) {
  Blueprint model{.sizes = sizes, .draft_head_follows_layers = true};
  model.layer = [=](const Scope& at, std::int64_t index) {
    ListSource lists{index, !sharing_layers.contains(index)};
    while (sharing_layers.contains(lists.layer)) --lists.layer;

    Layer layer;
    layer.add({pre_norm(at / "input_layernorm", norm), latent_attention(at / "self_attn", attention, lists)});
    layer.add({pre_norm(at / "post_attention_layernorm", norm),
               feed_forward.dense_layers.contains(index) ? mlp(at / "mlp", feed_forward.dense)
                                                         : experts(at / "mlp", feed_forward.sparse)});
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
