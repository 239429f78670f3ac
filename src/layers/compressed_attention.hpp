#pragma once

#include <vector>

#include "layers/pre_norm.hpp"
#include "layers/token_indexer.hpp"

namespace samebits {

// Attention to a window of single tokens and to compressed blocks of all tokens, with one head of 512 that is
// both key and value.
struct CompressedAttentionConfig {
  std::int64_t heads = 0;
  std::int64_t query_rank = 0;
  std::int64_t groups = 0;  // Of heads, in the output projection.
  std::int64_t group_rank = 0;
  std::int64_t window = 0;
  RopeConfig plain_rope;  // Of a layer with only the window.
  RopeConfig compressed_rope;
  TokenIndexerConfig indexer;  // It chooses blocks, at a ratio of 4.
  float epsilon = 1e-6F;
  std::vector<std::int64_t> ratios;  // Tokens in each layer's blocks: 4, 128, or 0 for none.

  static CompressedAttentionConfig take(Config& config, ModelSizes& sizes, const NormConfig& norm);
};

std::unique_ptr<Sublayer> compressed_attention(const Scope& module, const CompressedAttentionConfig& config,
                                               std::int64_t ratio);

}  // namespace samebits
