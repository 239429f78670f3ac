// An embedding of the latest two and three tokens: a look-up on the host, and its gated addition to the
// residual streams of hyper-connections.
#pragma once

#include <cstdint>
#include <set>

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

struct NgramConfig {
  std::set<std::int64_t> layers;  // Those that start with it, counted from 0.
  std::int64_t heads = 0;
  std::int64_t width = 0;      // Of all heads together.
  std::int32_t end_token = 0;  // No n-gram reaches back across it.
  float epsilon = 1e-6F;

  static NgramConfig take(Config& config, const ModelSizes& sizes, float epsilon);
};

std::unique_ptr<Step> ngram_embedding(const Scope& module, const NgramConfig& config);

}  // namespace samebits
