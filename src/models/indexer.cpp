#include "models/indexer.hpp"

#include "samebits/indexer.hpp"
#include "samebits/token_lists.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kQuerySize = std::int64_t{kIndexHeads} * kIndexHeadSize;

}  // namespace

// IndexPrepare adds the one to these weights itself.
Indexer::Indexer(WeightLoader& loader, const std::string& module, const DecoderConfig& config,
                 std::int64_t layer)
    : layer_(layer),
      blocks_(config.indexer.blocks),
      epsilon_(config.norm_epsilon),
      q_weight_(loader.small(module + ".q_layernorm.weight", {kIndexHeadSize})),
      k_weight_(loader.small(module + ".k_layernorm.weight", {kIndexHeadSize})) {}

// Like a router, it is not quantized: it is small, and its errors change what is chosen.
WeightLoader::Module Indexer::projection(const std::string& module) {
  return {.name = module + ".index_qk_proj", .outputs = kQuerySize + kIndexHeadSize, .as_stored = true};
}

Indexer::Lists Indexer::take_lists(Scratch& scratch) const {
  return {.slots = scratch.take(DType::i32, list_width()), .counts = scratch.take_vector(DType::i32)};
}

void Indexer::choose(Executor& execute, const Batch& batch, const ModelCache& cache,
                     const TensorView& projected, const Activations& x) const {
  const ModelCache::Layer& kept = cache.layers[layer_];
  const TensorView q = heads_of(projected, 0, kIndexHeads, kIndexHeadSize);
  execute(IndexPrepare{.q = q,
                       .k = projected.slice(1, kQuerySize, kIndexHeadSize),
                       .q_weight = q_weight_,
                       .k_weight = k_weight_,
                       .rope_table = cache.rope_table,
                       .qo_indptr = batch.qo_indptr,
                       .kv_indptr = batch.kv_indptr,
                       .kv_indices = batch.kv_indices,
                       .kv_last_page_len = batch.kv_last_page_len,
                       .ring_ids = batch.states,
                       .raw_keys = kept.raw_index_keys,
                       .index_cache = kept.index_keys,
                       .q_out = q,
                       .epsilon = epsilon_});
  execute(IndexSelect{.q = q,
                      .index_cache = kept.index_keys,
                      .qo_indptr = batch.qo_indptr,
                      .kv_indptr = batch.kv_indptr,
                      .kv_indices = batch.kv_indices,
                      .kv_last_page_len = batch.kv_last_page_len,
                      .blocks = x.chosen_blocks,
                      .max_kv_length = batch.max_kv_length});
}

void Indexer::expand(Executor& execute, const Batch& batch, const ModelCache& cache, const Activations& x,
                     const Lists& lists) const {
  const Dims& paged = cache.layers[layer_].keys.shape;
  execute(ExpandBlocks{.blocks = x.chosen_blocks,
                       .positions = batch.positions,
                       .list = lists.slots,
                       .counts = lists.counts,
                       .ratio = kIndexBlockTokens,
                       .table = PageTable{.requests = batch.requests,
                                          .kv_indptr = batch.kv_indptr,
                                          .kv_indices = batch.kv_indices,
                                          .page_size = paged[1],
                                          .pages = paged[0]}});
}

}  // namespace samebits
