// The n-gram embedding of one layer: a lookup on the host, and its gated addition to the residual streams.
#pragma once

#include <cstdint>
#include <string>

#include "models/activations.hpp"
#include "models/batch.hpp"
#include "models/model_cache.hpp"
#include "models/ngram_loader.hpp"

namespace samebits {

class NgramEmbedding {
 public:
  NgramEmbedding(WeightLoader& loader, const std::string& module, const DecoderConfig& config,
                 std::int64_t layer);

  [[nodiscard]] Needs needs(Scratch scratch, DType dtype) const;
  // These take all the layers' embeddings, and use their own columns. See Decoder::look_up_ngrams.
  void look_up(const TensorView& contexts, const TensorView& ngrams) const {
    table_(contexts, own_columns(ngrams));
  }
  // Adds to x.residual, which must be complete.
  void apply(Executor& execute, const Batch& batch, const ModelCache& cache, const Activations& x) const;

 private:
  struct Buffers {
    TensorView projected;
    TensorView normed;
  };

  Buffers take_buffers(Scratch& scratch, DType dtype) const;
  [[nodiscard]] TensorView own_columns(const TensorView& ngrams) const;

  const DecoderConfig& config_;
  std::int64_t layer_;
  NgramLookup table_;
  Linear key_value_;
  TensorView key_norm_;
  TensorView query_norm_;
  TensorView conv_norm_;
  TensorView conv_;
};

}  // namespace samebits
