#include "ops/indexer/checks.hpp"

#include "ops/rows/rows.hpp"

namespace samebits::indexer {

Argument CallChecker::read(std::string_view name, const TensorView& view) {
  read_.push_back({name, &view});
  return tensor(name, view);
}

Argument CallChecker::written(std::string_view name, const TensorView& view) {
  written_.push_back({name, &view});
  return tensor(name, view);
}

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

Device CallChecker::finish() {
  for (const NamedView& output : written_) {
    const Argument argument = tensor(output.name, *output.view);
    for (const NamedView& input : read_) argument.apart_from(input.name, *input.view);
    for (const NamedView& other : written_) {
      if (&other != &output) argument.apart_from(other.name, *other.view);
    }
  }
  return device();
}

}  // namespace samebits::indexer
