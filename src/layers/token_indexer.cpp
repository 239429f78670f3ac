#include "layers/token_indexer.hpp"

#include <fmt/core.h>

#include "samebits/token_indexer.hpp"
#include "samebits/top_k.hpp"

namespace samebits {

TokenIndexerConfig TokenIndexerConfig::take(Config& config, const ModelSizes& sizes,
                                            std::int64_t default_heads, bool interleaved_by_default) {
  config.allow_only("index_head_dim", kTokenKeySize);
  const std::int64_t heads = config.size_at_most("index_n_heads", kMaxTokenIndexHeads, default_heads);
  if (heads % 8 != 0)
    config.refuse_option("index_n_heads", fmt::format("must be a multiple of 8, not {}", heads));
  if (sizes.context_limit > TopK::kMaxScores) {
    config.refuse_option("max_position_embeddings",
                         fmt::format("gives a context of {} tokens, but an indexer takes at most {}",
                                     sizes.context_limit, TopK::kMaxScores));
  }
  return {heads, config.size_at_most("index_topk", TopK::kMaxChosen, TopK::kMaxChosen),
          config.flag("indexer_rope_interleave", interleaved_by_default)};
}

ColumnsHandle declare_token_lists(Layout& layout, const std::string& owner,
                                  const TokenIndexerConfig& config) {
  return layout.columns(kChosenBlocks, owner, DType::i32, config.tokens);
}

TokenIndexer::TokenIndexer(const Scope& module, const TokenIndexerConfig& config)
    : config_(config),
      weight_(module.weights.vector(module.name("k_norm.weight"), {kTokenKeySize})),
      bias_(module.weights.vector(module.name("k_norm.bias"), {kTokenKeySize})),
      keys_(module.layout().cache(module.name("keys"), module.weights.dtype(), [](const CacheShape& cache) {
        return Dims{cache.pages, cache.page_size, kTokenKeySize};
      })) {
  module.layout().work(
      module.prefix, {.per_pair = static_cast<double>(config.heads * kTokenKeySize) / Work::kAttentionRate});
}

// As in the published FP8 checkpoints, only the heads' weights are left unquantized.
std::vector<WeightLoader::Module> TokenIndexer::key_projections(const Scope& module,
                                                                const TokenIndexerConfig& config) {
  return {{module.name("wk"), kTokenKeySize},
          {.name = module.name("weights_proj"), .outputs = config.heads, .as_stored = true}};
}

WeightLoader::Module TokenIndexer::query_projection(const Scope& module, const TokenIndexerConfig& config) {
  return {module.name("wq_b"), config.heads * kTokenKeySize};
}

void TokenIndexer::choose(const Forward& pass, const TensorView& key_and_weights, const TensorView& queries,
                          const TensorView& rope_table, const TensorView& lists) const {
  const Batch& batch = pass.batch;
  const TensorView q = heads_of(queries, 0, config_.heads, kTokenKeySize);
  pass.execute(TokenKeyWrite{.q = q,
                             .k = key_and_weights.slice(1, 0, kTokenKeySize),
                             .weight = weight_,
                             .bias = bias_,
                             .positions = batch.positions,
                             .table = rope_table,
                             .slots = batch.slots,
                             .index_cache = pass[keys_],
                             .interleaved = config_.interleaved});
  pass.execute(TokenSelect{.q = q,
                           .weights = key_and_weights.slice(1, kTokenKeySize, config_.heads),
                           .index_cache = pass[keys_],
                           .places = batch.places(),
                           .tokens = lists,
                           .max_kv_length = batch.max_kv_length});
}

}  // namespace samebits
