#include "runtime/row_cache.hpp"

#include <algorithm>

#include "ops/attention/latent/op.hpp"
#include "ops/attention/lend/op.hpp"

namespace samebits {
namespace {

std::int64_t rows_in_pages(const Forward& pass, const RequestGroup& group) {
  return (group.kv_indptr.elements() - 1) * round_up(group.max_kv_length, pass.page_size());
}

// The rows' own lists, or all of their requests' pages if that is less. Returns how many entries those are.
std::int64_t name_entries(const Forward& pass, const RequestGroup& group,
                          const std::optional<TensorView>& tokens, LendRows& op) {
  const auto own = [&](const TensorView& rows) { return rows.slice(0, group.first_row, group.rows); };
  const std::int64_t in_pages = rows_in_pages(pass, group);
  const TensorView lists =
      tokens ? own(*tokens).slice(1, 0, std::min(tokens->shape[1], group.max_kv_length)) : TensorView{};
  const bool takes_pages = !tokens || in_pages < lists.elements();
  op.places = {own(pass.batch.positions), own(pass.batch.requests),
               takes_pages ? group.kv_indptr : pass.batch.kv_indptr, pass.batch.kv_indices};
  op.tokens = takes_pages ? std::nullopt : std::optional(lists);
  return takes_pages ? in_pages : lists.elements();
}

}  // namespace

bool pages_fit_segments(std::int64_t page_size) {
  return attention::stretched_start(1, attention::kLatentStretch) % page_size == 0;
}

int rank_for_page(std::int32_t first_page, std::int64_t position, int ranks) {
  return (first_page + latent::Deal::segment_of(static_cast<int>(position))) % ranks;
}

RowCache::RowCache(Layout& layout, const std::string& name, DType dtype, std::int64_t width,
                   const Ranks& ranks)
    : ranks_(&ranks), own_(layout.cache(name, dtype, [width, size = ranks.size()](const CacheShape& cache) {
        return Dims{ceil_div(cache.pages, cache.division == Division::pages ? size : 1),
                    ceil_div(cache.page_size, cache.division == Division::rows ? size : 1), width};
      })) {
  if (ranks.size() == 1) return;
  whole_ = layout.cache("whole rows", dtype, [width](const CacheShape& cache) {
    return Dims{cache.division != Division::none ? cache.pages : 0, cache.page_size, width};
  });
}

LendRows RowCache::lending(const Forward& pass) const {
  return {.whole = pass[whole_],
          .own = pass[own_],
          .places = pass.batch.places(),
          .ranks = ranks_->size(),
          .rank = ranks_->rank(),
          .by_pages = pass.division() == Division::pages};
}

void RowCache::keep(const Forward& pass) const {
  LendRows op = lending(pass);
  op.step = LendRows::Step::keep;
  op.tokens = pass.batch.positions.reshape({pass.batch.positions.elements(), 1});
  pass.execute(op);
}

void RowCache::borrow(const Forward& pass, const RequestGroup& group,
                      const std::optional<TensorView>& tokens) const {
  constexpr std::int64_t kMostLent = 1 << 16;  // It bounds the staging.
  LendRows op = lending(pass);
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

// An overlay moves each row twice.
std::int64_t RowCache::bytes_to_borrow(const Forward& pass, const RequestGroup& group) const {
  const TensorView own = pass[own_];
  return 2 * rows_in_pages(pass, group) * own.shape[2] * static_cast<std::int64_t>(size_of(own.dtype));
}

}  // namespace samebits
