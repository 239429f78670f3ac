// What makes latent attention sparse (DSA): the choice of each row's tokens.
#pragma once

#include <cstdint>

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"
#include "samebits/rope.hpp"

namespace samebits {

struct TokenIndexerConfig {
  std::int64_t heads = 0;
  std::int64_t tokens = 0;  // How many it chooses for each row.
  bool interleaved = false;
  bool pools = false;  // It chooses whole blocks, by keys that are pooled and not rotated.

  // After RoPE, which may lengthen the context.
  static TokenIndexerConfig take(Config& config, const ModelSizes& sizes, const TokenIndexerConfig& defaults);
  void take_pooling(Config& config);
};

// Where the indexer `owner` leaves its lists, which later layers may take over until the next one runs.
ColumnsHandle declare_token_lists(Layout& layout, const std::string& owner, const TokenIndexerConfig& config);

class TokenIndexer {
 public:
  // The attention loads these, to share GEMMs with its own.
  struct Projections {
    std::vector<WeightLoader::Module> of_input;
    WeightLoader::Module of_queries;  // Of their low-rank form.
  };

  virtual ~TokenIndexer() = default;

  [[nodiscard]] virtual Projections projections(const Scope& module) const = 0;

  // From their outputs, which it overwrites. It fills `lists`, and returns the tokens that those stand for.
  [[nodiscard]] virtual TensorView choose(const Forward& pass, const TensorView& of_input,
                                          const TensorView& queries, const TensorView& lists) const = 0;
};

// `scratch` is the attention's.
std::unique_ptr<TokenIndexer> load_indexer(const Scope& module, const TokenIndexerConfig& config,
                                           const RopeConfig& rope, Layout::Scratch& scratch);

}  // namespace samebits
