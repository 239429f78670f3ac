#include "layers/indexer.hpp"

#include <fmt/core.h>

#include "samebits/indexer.hpp"
#include "samebits/token_lists.hpp"
#include "samebits/top_k.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kQuerySize = std::int64_t{kIndexHeads} * kIndexHeadSize;
constexpr std::int64_t kBlock = kIndexBlockTokens;

}  // namespace

IndexerConfig IndexerConfig::take(Config& config, std::int64_t rotary_size, float epsilon) {
  config.require("indexer_n_heads", kIndexHeads);
  config.require("indexer_kv_heads", 1);
  config.require("indexer_head_dim", kIndexHeadSize);
  config.require("indexer_compress_ratio", kBlock);
  const std::int64_t budget = config.size_at_most("indexer_budget", TopK::kMaxChosen * kBlock);
  if (budget % kBlock != 0)
    config.refuse_option("indexer_budget", fmt::format("must be a multiple of {}, not {}", kBlock, budget));
  if (rotary_size > kIndexHeadSize) {
    config.refuse_option("partial_rotary_factor", fmt::format("rotates {} values, but an index head has {}",
                                                              rotary_size, kIndexHeadSize));
  }
  return {budget / kBlock, epsilon};
}

// IndexPrepare adds the one to these weights itself.
Indexer::Indexer(const Scope& module, const IndexerConfig& config, Layout::Scratch& scratch)
    : epsilon_(config.epsilon),
      q_weight_(module.weights.vector(module.name("q_layernorm.weight"), {kIndexHeadSize})),
      k_weight_(module.weights.vector(module.name("k_layernorm.weight"), {kIndexHeadSize})),
      block_keys_(module.layout().cache(module.name("block_keys"), module.weights.dtype(),
                                        [](const CacheShape& cache) {
                                          return Dims{cache.pages, cache.page_size / kBlock, kIndexHeadSize};
                                        })),
      latest_keys_(
          module.layout().cache(module.name("latest_keys"), module.weights.dtype(),
                                [](const CacheShape& cache) {
                                  return Dims{cache.states, kBlock - 1 + cache.max_drafts, kIndexHeadSize};
                                })),
      blocks_(module.layout().columns(kChosenBlocks, module.prefix, DType::i32, config.blocks)),
      slots_(scratch.take(DType::i32, (config.blocks + 1) * kBlock - 1)),
      counts_(scratch.take(DType::i32, 1)) {}

// Like a router, it is not quantized: it is small, and its errors change what is chosen.
WeightLoader::Module Indexer::projection(const Scope& module) {
  return {.name = module.name("index_qk_proj"), .outputs = kQuerySize + kIndexHeadSize, .as_stored = true};
}

Indexer::Lists Indexer::choose(const Forward& pass, const TensorView& projected, const TensorView& rope_table,
                               const TensorView& keys) const {
  const Batch& batch = pass.batch;
  const TensorView q = heads_of(projected, 0, kIndexHeads, kIndexHeadSize);
  const Lists lists{pass[slots_], pass.vector(counts_)};
  pass.execute(IndexPrepare{.q = q,
                            .k = projected.slice(1, kQuerySize, kIndexHeadSize),
                            .q_weight = q_weight_,
                            .k_weight = k_weight_,
                            .rope_table = rope_table,
                            .qo_indptr = batch.qo_indptr,
                            .kv_indptr = batch.kv_indptr,
                            .kv_indices = batch.kv_indices,
                            .kv_last_page_len = batch.kv_last_page_len,
                            .ring_ids = batch.states,
                            .raw_keys = pass[latest_keys_],
                            .index_cache = pass[block_keys_],
                            .q_out = q,
                            .epsilon = epsilon_});
  pass.execute(IndexSelect{.q = q,
                           .index_cache = pass[block_keys_],
                           .qo_indptr = batch.qo_indptr,
                           .kv_indptr = batch.kv_indptr,
                           .kv_indices = batch.kv_indices,
                           .kv_last_page_len = batch.kv_last_page_len,
                           .blocks = pass[blocks_],
                           .max_kv_length = batch.max_kv_length});
  pass.execute(ExpandBlocks{.blocks = pass[blocks_],
                            .positions = batch.positions,
                            .list = lists.slots,
                            .counts = lists.counts,
                            .ratio = kIndexBlockTokens,
                            .table = PageTable{.requests = batch.requests,
                                               .kv_indptr = batch.kv_indptr,
                                               .kv_indices = batch.kv_indices,
                                               .page_size = keys.shape[1],
                                               .pages = keys.shape[0]}});
  return lists;
}

}  // namespace samebits
