// The sizes of a model, from which both its config and its random tensors are made.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/json.hpp"
#include "samebits/rope.hpp"

namespace samebits::bench {

struct ModelShape {
  struct Mixture {
    std::int64_t experts = 0;  // A dense model has none.
    std::int64_t experts_per_token = 0;
    std::int64_t intermediate = 0;
    std::int64_t shared_intermediate = 0;
    std::set<std::int64_t> dense_layers;

    [[nodiscard]] bool is_sparse(std::int64_t layer) const {
      return experts > 0 && !dense_layers.contains(layer);
    }
  };

  struct DeltaNet {
    std::set<std::int64_t> layers;  // Only a hybrid has any.
    std::int64_t key_heads = 0;
    std::int64_t value_heads = 0;
  };

  struct Ngrams {
    static constexpr std::int64_t kHeads = 16;

    std::set<std::int64_t> layers;
    std::int64_t width = 0;
  };

  struct Latent {
    std::int64_t query_rank = 0;  // Zero without latent attention. Its values have `head_size`.
    std::int64_t plain_size = 0;
    std::int64_t index_heads = 0;
  };

  std::string architecture;
  std::int64_t layers = 0;
  std::int64_t vocabulary = 0;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  RopeConfig rope;  // Its positions are the context limit.
  Mixture mixture;
  DeltaNet delta_net;
  // These three are for qwen4_exp.
  std::int64_t indexer_blocks = 0;
  std::int64_t hyper_rank = 0;
  Ngrams ngrams;
  Latent latent;
  // For each layer of a Flash model: 1 for MiMo's window or GLM's delta net, or DeepSeek's ratio.
  std::vector<std::int64_t> kinds;
  Json options = Json::object();  // Any others of config.json.

  [[nodiscard]] bool is_latent() const { return latent.query_rank > 0; }
  [[nodiscard]] bool is_hybrid() const { return !delta_net.layers.empty(); }
  [[nodiscard]] std::int64_t sparse_layers() const {
    return mixture.experts > 0 ? layers - std::ssize(mixture.dense_layers) : 0;
  }
  void announce_exl3() { options["quantization_config"]["quant_method"] = "exl3"; }
  [[nodiscard]] Json config() const;
};

}  // namespace samebits::bench
