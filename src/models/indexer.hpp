// What makes attention sparse (QSA): the choice of each row's tokens.
#pragma once

#include <cstdint>
#include <string>

#include "models/activations.hpp"
#include "models/batch.hpp"
#include "models/model_cache.hpp"
#include "models/weight_loader.hpp"

namespace samebits {

class Indexer {
 public:
  struct Lists {
    TensorView slots;
    TensorView counts;
  };

  Indexer(WeightLoader& loader, const std::string& module, const DecoderConfig& config, std::int64_t layer);

  // The attention loads it, to share a GEMM with its own.
  static WeightLoader::Module projection(const std::string& module);
  Lists take_lists(Scratch& scratch) const;

  // From that projection's output, which it overwrites, to the cache and x.chosen_blocks.
  void choose(Executor& execute, const Batch& batch, const ModelCache& cache, const TensorView& projected,
              const Activations& x) const;
  // From x.chosen_blocks to the slots of their tokens.
  void expand(Executor& execute, const Batch& batch, const ModelCache& cache, const Activations& x,
              const Lists& lists) const;

 private:
  [[nodiscard]] std::int64_t list_width() const { return (blocks_ + 1) * IndexerConfig::kBlockTokens - 1; }

  std::int64_t layer_;
  std::int64_t blocks_;
  float epsilon_;
  TensorView q_weight_;
  TensorView k_weight_;
};

}  // namespace samebits
