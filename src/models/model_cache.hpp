// What a decoder keeps of its sequences between passes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "models/decoder_config.hpp"
#include "models/storage.hpp"

namespace samebits {

struct CacheShape {
  std::int64_t pages = 0;  // One page number serves all layers.
  std::int64_t page_size = 0;
  std::int64_t states = 0;      // Of recurrent layers, one for each running sequence.
  std::int64_t max_drafts = 0;  // How many tokens a sequence may take back.
};

// It starts with any content.
class ModelCache {
 public:
  // A layer has only those that its kind needs.
  struct Layer {
    TensorView keys;  // [pages, page_size, kv_heads, head_size]
    TensorView values;
    TensorView index_keys;  // One for each block of a page.

    // For each state.
    TensorView raw_index_keys;
    TensorView delta_matrices;
    TensorView delta_history;
    TensorView ngram_history;
  };

  ModelCache(const DecoderConfig& config, DType dtype, Device device, const CacheShape& shape);

  // All but the RoPE table's. It is linear in pages and in states.
  static std::size_t bytes_for(const DecoderConfig& config, DType dtype, const CacheShape& shape);
  [[nodiscard]] std::size_t bytes() const { return storage_.bytes(); }

  std::vector<Layer> layers;
  TensorView rope_table;

 private:
  Storage storage_;
};

}  // namespace samebits
