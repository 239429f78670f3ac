#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "layers/pre_norm.hpp"
#include "layers/token_indexer.hpp"
#include "samebits/latent_attention.hpp"
#include "samebits/rope.hpp"

namespace samebits {

// Multi-head latent attention, always in its absorbed form.
struct LatentAttentionConfig {
  std::int64_t heads = 0;
  std::int64_t query_rank = 0;  // Zero: the queries come straight from the input.
  std::int64_t plain_size = 0;  // Of a query's or a key's head, before its rotary values.
  std::int64_t value_size = 0;
  std::int64_t rotary_size = kLatentRotarySize;  // Or zero.
  RopeConfig rope;
  bool interleaved = true;
  float scale = 0;
  float epsilon = 1e-6F;
  std::optional<TokenIndexerConfig> indexer;  // It makes the attention sparse.

  // All but the indexer. The first five fields of `defaults` are those of the class in transformers.
  static LatentAttentionConfig take(Config& config, ModelSizes& sizes, const NormConfig& norm,
                                    const LatentAttentionConfig& defaults);
};

// Whose lists a sparse layer attends to.
struct ListSource {
  std::int64_t layer = 0;
  bool is_own = true;  // Otherwise that is an earlier layer, and this one has no indexer.
};

std::unique_ptr<Sublayer> latent_attention(const Scope& module, const LatentAttentionConfig& config,
                                           ListSource lists = {});

}  // namespace samebits
