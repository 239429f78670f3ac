// What makes attention sparse (QSA): the choice of each row's tokens.
#pragma once

#include <cstdint>

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

struct IndexerConfig {
  std::int64_t blocks = 0;  // How many it chooses for each row.
  float epsilon = 1e-6F;

  static IndexerConfig take(Config& config, std::int64_t rotary_size, float epsilon);
};

class Indexer {
 public:
  // Each row's tokens, by their slots in the cache.
  struct Lists {
    TensorView slots;
    TensorView counts;
  };

  // `scratch` is the attention's.
  Indexer(const Scope& module, const IndexerConfig& config, Layout::Scratch& scratch);

  // The attention loads it, to share a GEMM with its own.
  static WeightLoader::Module projection(const Scope& module);

  // From that projection's output, which it overwrites. `keys` is the attention's cache.
  [[nodiscard]] Lists choose(const Forward& pass, const TensorView& projected, const TensorView& rope_table,
                             const TensorView& keys) const;

 private:
  float epsilon_;
  TensorView q_weight_;
  TensorView k_weight_;
  CacheHandle block_keys_;
  CacheHandle latest_keys_;  // Of the block that each sequence has yet to fill.
  ColumnsHandle blocks_;
  ScratchHandle slots_;
  ScratchHandle counts_;
};

}  // namespace samebits
