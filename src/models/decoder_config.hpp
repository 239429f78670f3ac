#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>

#include "checkpoint/quantization.hpp"
#include "samebits/rope.hpp"

namespace samebits {

// The layers whose MLP is a mixture of experts. A dense model has no experts.
struct MixtureConfig {
  std::int64_t experts = 0;
  std::int64_t experts_per_token = 0;
  std::int64_t intermediate = 0;
  std::int64_t shared_intermediate = 0;  // Zero without a shared expert.
  bool renormalize = false;              // A token's chosen weights add up to one.
  std::int64_t sparse_step = 1;          // The last layer of each run of this many is sparse,
  std::set<std::int64_t> dense_layers;   // unless it is listed here.

  [[nodiscard]] bool is_sparse(std::int64_t layer) const {
    return experts > 0 && (layer + 1) % sparse_step == 0 && !dense_layers.contains(layer);
  }
};

// The layers that have a gated delta net in place of attention.
struct DeltaNetConfig {
  static constexpr std::int64_t kHeadSize = 128;  // Of keys and of values.
  static constexpr std::int64_t kTaps = 4;

  std::set<std::int64_t> layers;
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  bool sigmoid_gate = false;  // Otherwise the output's gate is SiLU.

  // Queries, keys and values, which pass through the convolution.
  [[nodiscard]] std::int64_t channels() const { return (2 * key_heads + value_heads) * kHeadSize; }
};

// With heads, all attention is sparse (QSA): an indexer chooses blocks of tokens for each row.
struct IndexerConfig {
  static constexpr std::int64_t kHeadSize = 128;
  static constexpr std::int64_t kBlockTokens = 4;

  std::int64_t heads = 0;
  std::int64_t blocks = 0;  // How many it chooses: the budget in tokens, over kBlockTokens.
};

// With more than one stream, hyper-connections take the place of the layers' norms and the final one.
struct HyperConnectionConfig {
  std::int64_t streams = 1;
  std::int64_t rank = 0;
};

// The layers at whose start an embedding of the latest two and three tokens joins the residual streams.
struct NgramConfig {
  static constexpr std::int64_t kTokens = 3;
  static constexpr std::int64_t kTaps = 4;  // They lie kTokens apart.

  std::set<std::int64_t> layers;  // Counted from 0.
  std::int64_t heads_per_ngram = 0;
  std::int64_t width = 0;      // Of all heads together.
  std::int64_t end_token = 0;  // No n-gram reaches back across it.

  [[nodiscard]] std::int64_t heads() const { return (kTokens - 1) * heads_per_ngram; }
};

// A decoder whose layers have a mixer (grouped-query attention or a delta net) and SwiGLU.
struct DecoderConfig {
  std::string architecture;  // The model_type.
  std::int64_t layers = 0;
  std::int64_t vocabulary = 0;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  float norm_epsilon = 0;
  RopeConfig rope;  // Its positions are the context limit.
  Quantization quantization;
  MixtureConfig mixture;
  DeltaNetConfig delta_net;
  IndexerConfig indexer;
  HyperConnectionConfig hyper;
  NgramConfig ngrams;
  bool multimodal = false;  // Checkpoints may wrap the text model, beside a vision tower and a draft layer.
  bool tied_head = false;   // The embedding table is also the output matrix.
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;         // Each query and key head is normed before RoPE.
  bool attention_gate = false;  // q_proj gives, head by head, a query and then a gate for the output.
  bool norms_add_one = false;   // Norms multiply by 1 + weight, except that of a delta net.

  [[nodiscard]] std::int64_t sparse_layers() const {
    std::int64_t count = 0;
    for (std::int64_t layer = 0; layer < layers; ++layer) count += mixture.is_sparse(layer) ? 1 : 0;
    return count;
  }
  [[nodiscard]] std::int64_t residual_width() const { return hyper.streams * hidden; }
  [[nodiscard]] std::int64_t attention_layers() const { return layers - std::ssize(delta_net.layers); }
  [[nodiscard]] std::int64_t indexed_layers() const { return indexer.heads > 0 ? attention_layers() : 0; }
  // Whether a sequence has state beside its pages.
  [[nodiscard]] bool is_recurrent() const {
    return !delta_net.layers.empty() || !ngrams.layers.empty() || indexed_layers() > 0;
  }
};

// Reads the folder's config.json, and refuses by name whatever is not supported.
DecoderConfig read_decoder_config(const std::filesystem::path& folder);

}  // namespace samebits
