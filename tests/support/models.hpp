#pragma once

#include "bench/model_shape.hpp"

namespace samebits::testing {

using bench::ModelShape;

// A Qwen3 whose first layer has an MLP, and whose second has experts.
inline ModelShape tiny_config() {
  return {.architecture = "qwen3_moe",
          .layers = 2,
          .vocabulary = 256,
          .hidden = 128,
          .intermediate = 256,
          .heads = 2,
          .kv_heads = 1,
          .head_size = 128,
          .rope = {.positions = 512, .rotary_size = 128},
          .mixture = {.experts = 4, .experts_per_token = 2, .intermediate = 128, .dense_layers = {0}}};
}

// The same two layers for a model with latent attention. Two ranks can divide each of their parts.
inline ModelShape tiny_latent(ModelShape config) {
  config.layers = 2;
  config.vocabulary = 1024;
  config.hidden = config.intermediate = 256;
  config.latent.query_rank = 128;
  config.heads = 2;
  config.mixture = {.experts = 4, .experts_per_token = 2, .intermediate = 256, .dense_layers = {0}};
  return config;
}

}  // namespace samebits::testing
