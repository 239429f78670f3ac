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

// A decoder with pre-norm layers, grouped-query attention and SwiGLU.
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
  bool tied_head = false;  // The embedding table is also the output matrix.
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;  // Each query and key head is normed before RoPE.

  [[nodiscard]] std::int64_t sparse_layers() const {
    std::int64_t count = 0;
    for (std::int64_t layer = 0; layer < layers; ++layer) count += mixture.is_sparse(layer) ? 1 : 0;
    return count;
  }
};

// Reads the folder's config.json, and refuses by name whatever is not supported.
DecoderConfig read_decoder_config(const std::filesystem::path& folder);

}  // namespace samebits
