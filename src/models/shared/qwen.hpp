// Options that several of the Qwen architectures read alike.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "layers/attention.hpp"
#include "layers/draft_head.hpp"
#include "layers/experts.hpp"
#include "layers/mlp.hpp"

namespace samebits::qwen {

// Refuses sliding windows, and passes over their sizes where they are off.
void take_windows(Config& config);

// Attention with norms of its queries and keys, as from Qwen3 on.
AttentionConfig take_normed_attention(Config& config, ModelSizes& sizes, const NormConfig& norm,
                                      const AttentionConfig::Defaults& defaults);

// Experts in some layers, and MLPs in the rest.
struct FeedForward {
  std::set<std::int64_t> sparse_layers;
  ExpertsConfig sparse;
  MlpConfig dense;

  static FeedForward take(Config& config, const ModelSizes& sizes);
  [[nodiscard]] std::unique_ptr<Sublayer> load(const Scope& module, std::int64_t layer) const;
};

// The hybrids' layers that have a delta net. The others have gated attention, by one of these names.
std::set<std::int64_t> take_delta_layers(Config& config, const ModelSizes& sizes,
                                         const std::vector<Json>& attention_names);
AttentionConfig take_gated_attention(Config& config, ModelSizes& sizes, const NormConfig& norm,
                                     double partial_rotary_factor);
// Their experts, which every layer has, with a shared one.
ExpertsConfig take_hybrid_experts(Config& config);

// Their draft head, around a layer of attention.
using LoadLayer = std::function<Layer(const Scope& layer, bool has_delta_net)>;
DraftHead draft_head(const Scope& head, const NormConfig& norm, const LoadLayer& load_layer);

}  // namespace samebits::qwen
