// The argument checks that the indexer's ops share.
#pragma once

#include <string_view>

#include "core/overlap_checker.hpp"
#include "samebits/indexer.hpp"

namespace samebits::indexer {

class CallChecker : public OverlapChecker {
 public:
  using OverlapChecker::OverlapChecker;

  // [outer, inner, 128] floats in aligned rows that do not overlap.
  void heads(std::string_view name, const TensorView& view);

  // Everything that Batch relies on, for an op whose q and index_cache were named to read() or written().
  template <class Op>
  void batch(const Op& op) {
    queries_and_cache(op.q, op.index_cache);
    indices("kv_last_page_len", op.kv_last_page_len);
    indices("qo_indptr", op.qo_indptr).shape({op.kv_last_page_len.shape[0] + 1});
    indices("kv_indptr", op.kv_indptr).shape(op.qo_indptr.shape);
    indices("kv_indices", op.kv_indices);
  }
  Argument indices(std::string_view name, const TensorView& view);

 private:
  void queries_and_cache(const TensorView& q, const TensorView& index_cache);
};

// The inputs of IndexScores or IndexSelect.
template <class Op>
void check_scoring(CallChecker& check, const Op& op) {
  constexpr std::int64_t kMaxKvLength = std::int64_t{1} << 22;
  check.read("index_cache", op.index_cache).dtype(kHalfTypes);
  check.read("q", op.q).dtype(op.index_cache.dtype);
  check.batch(op);
  check.require(op.max_kv_length >= 1 && op.max_kv_length <= kMaxKvLength,
                "max_kv_length must be from 1 to {}, not {}", kMaxKvLength, op.max_kv_length);
}

}  // namespace samebits::indexer
