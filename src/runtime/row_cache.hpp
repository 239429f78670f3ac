#pragma once

#include <cstdint>
#include <string>

#include "runtime/forward.hpp"

namespace samebits {

struct LendRows;

// Whether pages of this size can be dealt out by the segments of latent attention.
bool pages_fit_segments(std::int64_t page_size);
// Where the page at `position` of a sequence should then lie. Page p lies on rank p % ranks.
int rank_for_page(std::int32_t first_page, std::int64_t position, int ranks);

// A layer's cache of one row for each token. Where the engine divides it, the layers take turns with one
// whole cache, into which the ranks copy what a pass reads.
class RowCache {
 public:
  RowCache() = default;
  // It may be divided among `ranks`. All of a layout's have the same dtype and width.
  RowCache(Layout& layout, const std::string& name, DType dtype, std::int64_t width, const Ranks& ranks);

  // [pages, page_size, width], to write the pass's rows to.
  [[nodiscard]] TensorView in(const Forward& pass) const { return pass[is_divided(pass) ? whole_ : own_]; }
  [[nodiscard]] TensorView own(const Forward& pass) const { return pass[own_]; }
  [[nodiscard]] bool is_divided(const Forward& pass) const {
    return ranks_->size() > 1 && pass.division() != Division::none;
  }

  // The rest is for a divided one. This keeps the rows that have been written.
  void keep(const Forward& pass) const;
  // Brings in the `tokens` of each of the group's rows, or without them all of its request's.
  void borrow(const Forward& pass, const RequestGroup& group, const std::optional<TensorView>& tokens) const;
  // What a rank receives for all of them.
  [[nodiscard]] std::int64_t bytes_to_borrow(const Forward& pass, const RequestGroup& group) const;

 private:
  [[nodiscard]] LendRows lending(const Forward& pass) const;

  const Ranks* ranks_ = nullptr;
  CacheHandle own_;
  CacheHandle whole_;
};

}  // namespace samebits
