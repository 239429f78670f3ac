#include "ops/indexer/checks.hpp"

#include "ops/rows/rows.hpp"

namespace samebits::indexer {

void CallChecker::heads(std::string_view name, const TensorView& view) {
  tensor(name, view).rank(3).shape(with_last(view.shape, kIndexHeadSize));
  check_head_rows(*this, name, view).aligned(16);
}

Argument CallChecker::indices(std::string_view name, const TensorView& view) {
  return read(name, view).dtype(DType::i32).rank(1).packed().matrix();
}

void CallChecker::queries_and_cache(const TensorView& q, const TensorView& index_cache) {
  heads("q", q);
  require(q.shape[1] == kIndexHeads, "q must have {} heads, not {}", kIndexHeads, q.shape[1]);
  heads("index_cache", index_cache);
  const std::int64_t blocks = index_cache.shape[1];
  require(blocks > 0 && blocks % 4 == 0 && blocks <= kMaxExtent / kIndexBlockTokens,
          "index_cache's pages must hold a multiple of 4 blocks (16 tokens), up to 2^28, not {}", blocks);
}

}  // namespace samebits::indexer
