#pragma once

#include <cstdint>
#include <optional>

#include "layers/indexer.hpp"
#include "layers/pre_norm.hpp"
#include "samebits/rope.hpp"

namespace samebits {

// Grouped-query attention with RoPE.
struct AttentionConfig {
  // Those of the architecture's class in transformers.
  struct Defaults {
    std::optional<std::int64_t> kv_heads;         // Otherwise as many as the heads.
    std::optional<std::int64_t> head_size;        // Otherwise the heads share out the hidden size.
    std::optional<double> partial_rotary_factor;  // Without one, whole heads are rotated.
  };

  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  RopeConfig rope;
  bool qkv_bias = false;
  bool out_bias = false;
  std::optional<NormConfig> qk_norm;  // Of each query and key head, before RoPE.
  bool gated = false;                 // q_proj gives, head by head, a query and then a gate for the output.
  std::optional<IndexerConfig> indexer;  // It makes the attention sparse.
  std::int64_t window = 0;  // If not zero, how many tokens a row sees. Pages are kept all the same.

  // The heads and RoPE. The architecture sets the rest.
  static AttentionConfig take(Config& config, ModelSizes& sizes, const Defaults& defaults);
  void take_window(Config& config, const ModelSizes& sizes);
};

std::unique_ptr<Sublayer> grouped_attention(const Scope& module, const AttentionConfig& config);

}  // namespace samebits
