// What makes latent attention sparse (DSA): the choice of each row's tokens.
#pragma once

#include <cstdint>

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

struct TokenIndexerConfig {
  std::int64_t heads = 0;
  std::int64_t tokens = 0;  // How many it chooses for each row.
  bool interleaved = false;

  // After RoPE, which may lengthen the context.
  static TokenIndexerConfig take(Config& config, const ModelSizes& sizes, std::int64_t default_heads,
                                 bool interleaved_by_default);
};

// Where the indexer `owner` leaves its lists, which later layers may take over until the next one runs.
ColumnsHandle declare_token_lists(Layout& layout, const std::string& owner, const TokenIndexerConfig& config);

class TokenIndexer {
 public:
  TokenIndexer(const Scope& module, const TokenIndexerConfig& config);

  // The attention loads these, to share GEMMs with its own: two of the layer's input, and one of its queries'
  // low-rank form.
  [[nodiscard]] static std::vector<WeightLoader::Module> key_projections(const Scope& module,
                                                                         const TokenIndexerConfig& config);
  [[nodiscard]] static WeightLoader::Module query_projection(const Scope& module,
                                                             const TokenIndexerConfig& config);

  // From their outputs. It overwrites `queries`.
  void choose(const Forward& pass, const TensorView& key_and_weights, const TensorView& queries,
              const TensorView& rope_table, const TensorView& lists) const;

 private:
  TokenIndexerConfig config_;
  TensorView weight_;
  TensorView bias_;
  CacheHandle keys_;
};

}  // namespace samebits
