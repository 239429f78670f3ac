// What DeepSeek-V3 and its relatives share.
#pragma once

#include <set>
#include <vector>

#include "layers/blueprint.hpp"
#include "layers/experts.hpp"
#include "layers/latent_attention.hpp"
#include "layers/mlp.hpp"
#include "models/shared/layer_lists.hpp"

namespace samebits::deepseek {

inline constexpr ExpertsConfig::BiasedRouter kRouter{.groups = 8, .top_groups = 4, .scale = 2.5F};
inline const LatentAttentionConfig kAttention{
    .heads = 128, .query_rank = 1536, .plain_size = 128, .value_size = 128};

// MLPs in the first layers, and experts in the rest.
struct FeedForward {
  std::set<std::int64_t> dense_layers;
  MlpConfig dense;
  ExpertsConfig sparse;

  static FeedForward take(Config& config, const ModelSizes& sizes,
                          const ExpertsConfig::BiasedRouter& defaults);
  [[nodiscard]] std::unique_ptr<Sublayer> load(const Scope& module, std::int64_t layer) const;
};

// Gives the attention its indexer.
void take_indexer(Config& config, const ModelSizes& sizes, LatentAttentionConfig& attention,
                  std::int64_t default_heads, bool interleaved_by_default);

// Pre-norm layers, and a draft head after them. The `sharing_layers` have no indexer, and take the latest
// lists.
Blueprint blueprint(const ModelSizes& sizes, const NormConfig& norm, const LatentAttentionConfig& attention,
                    const FeedForward& feed_forward, const std::set<std::int64_t>& sharing_layers = {});

}  // namespace samebits::deepseek
