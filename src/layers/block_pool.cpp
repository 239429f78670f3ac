#include "layers/block_pool.hpp"

#include <algorithm>

#include "ops/attention/heads/op.hpp"
#include "ops/attention/pool/op.hpp"
#include "samebits/token_indexer.hpp"

namespace samebits {

BlockPool::BlockPool(const Scope& module, std::string_view bias, const Shape& shape, Layout::Scratch& scratch)
    : bias_(module.weights.in_f32(module.name(bias), {shape.ratio, shape.channels()})),
      ring_(module, shape.dtype, 2 * shape.channels(), (shape.overlaps ? 2 : 1) * shape.ratio - 1),
      values_(scratch.take(shape.dtype, shape.width)),
      slots_(scratch.take(DType::i32, 1)),
      starts_(scratch.take(DType::i32, 1)),
      last_blocks_(scratch.take(DType::i32, 1)) {}

BlockPool::Entries BlockPool::pool(const Forward& pass, const TensorView& values_and_gates) const {
  const Entries made{pass[values_], pass.vector(slots_), pass.vector(starts_), pass.vector(last_blocks_)};
  const RecentRows recent = ring_.with(pass, values_and_gates);
  pass.execute(PoolBlocks{recent, bias_, pass.batch.slots, pass.page_size(), made.values, made.slots,
                          made.starts, made.last_blocks});
  pass.execute(KeepRecent{recent});
  return made;
}

BlockKeys::BlockKeys(const Scope& module, std::int64_t heads)
    : keys_(module.layout().cache(module.name("keys"), module.weights.dtype(), [](const CacheShape& cache) {
        return Dims{cache.pages, cache.page_size / kRatio, kTokenKeySize};
      })) {
  module.layout().work(module.prefix, {.per_pair = static_cast<double>(heads * kTokenKeySize) / kRatio /
                                                   Work::kAttentionRate});
}

// To TokenSelect, each block is a token.
void BlockKeys::choose(const Forward& pass, const BlockPool::Entries& keys, const TensorView& queries,
                       const TensorView& weights, const TensorView& blocks) const {
  const Batch& batch = pass.batch;
  const TensorView cache = pass[keys_];
  pass.execute(HeadWrite{heads_of(keys.values, 0, 1, kTokenKeySize), keys.slots,
                         cache.reshape({cache.shape[0], cache.shape[1], 1, kTokenKeySize})});
  pass.execute(TokenSelect{.q = heads_of(queries, 0, weights.shape[1], kTokenKeySize),
                           .weights = weights,
                           .index_cache = cache,
                           .places = {keys.last_blocks, batch.requests, batch.kv_indptr, batch.kv_indices},
                           .tokens = blocks,
                           .max_kv_length = std::max<std::int64_t>(batch.max_kv_length / kRatio, 1)});
}

}  // namespace samebits
