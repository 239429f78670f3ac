#include "runtime/row_cache.hpp"

#include <algorithm>

#include "ops/attention/lend/op.hpp"

namespace samebits {
namespace {

// The rows' own lists, or all of their requests' pages if that is less. Returns how many entries those are.
std::int64_t name_entries(const Forward& pass, const RequestGroup& group,
                          const std::optional<TensorView>& tokens, LendRows& op) {
  const auto own = [&](const TensorView& rows) { return rows.slice(0, group.first_row, group.rows); };
  const std::int64_t in_pages =
      (group.kv_indptr.elements() - 1) * round_up(group.max_kv_length, pass.page_size());
  const TensorView lists =
      tokens ? own(*tokens).slice(1, 0, std::min(tokens->shape[1], group.max_kv_length)) : TensorView{};
  const bool takes_pages = !tokens || in_pages < lists.elements();
  op.places = {own(pass.batch.positions), own(pass.batch.requests),
               takes_pages ? group.kv_indptr : pass.batch.kv_indptr, pass.batch.kv_indices};
  op.tokens = takes_pages ? std::nullopt : std::optional(lists);
  return takes_pages ? in_pages : lists.elements();
}

}  // namespace

RowCache::RowCache(Layout& layout, const std::string& name, DType dtype, std::int64_t width,
                   const Ranks& ranks)
    : ranks_(&ranks), own_(layout.cache(name, dtype, [width, size = ranks.size()](const CacheShape& cache) {
        return Dims{cache.pages, ceil_div(cache.page_size, cache.is_divided ? size : 1), width};
      })) {
  if (ranks.size() == 1) return;
  whole_ = layout.cache("whole rows", dtype, [width](const CacheShape& cache) {
    return Dims{cache.is_divided ? cache.pages : 0, cache.page_size, width};
  });
}

void RowCache::share(const Forward& pass, const std::optional<TensorView>& tokens) const {
  constexpr std::int64_t kMostLent = 1 << 16;  // It bounds the staging.
  if (!is_divided(pass)) return;
  const TensorView& positions = pass.batch.positions;
  LendRows op{.step = LendRows::Step::keep,
              .whole = pass[whole_],
              .own = pass[own_],
              .places = pass.batch.places(),
              .tokens = positions.reshape({positions.elements(), 1}),
              .ranks = ranks_->size(),
              .rank = ranks_->rank()};
  pass.execute(op);

  for (const RequestGroup& group : pass.batch.groups) {
    const std::int64_t entries = name_entries(pass, group, tokens, op);
    for (op.first = 0; op.first < entries; op.first += kMostLent) {
      const TensorView lent =
          pass.execute.stage(op.whole.dtype, {std::min(kMostLent, entries - op.first), op.whole.shape[2]});
      op.lent = lent;
      op.step = LendRows::Step::lend;
      pass.execute(op);
      pass.execute.overlay(lent);
      op.step = LendRows::Step::collect;
      pass.execute(op);
    }
  }
}

}  // namespace samebits
