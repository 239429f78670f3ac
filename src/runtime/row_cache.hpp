#pragma once

#include <cstdint>
#include <string>

#include "runtime/forward.hpp"

namespace samebits {

// A layer's cache of one row for each token. Where the engine divides it, each rank keeps some rows of every
// page, and the layers take turns with one whole cache, into which the ranks copy what a pass reads.
class RowCache {
 public:
  RowCache() = default;
  // It may be divided among `ranks`. All of a layout's have the same dtype and width.
  RowCache(Layout& layout, const std::string& name, DType dtype, std::int64_t width, const Ranks& ranks);

  // [pages, page_size, width], to write the pass's rows to.
  [[nodiscard]] TensorView in(const Forward& pass) const { return pass[is_divided(pass) ? whole_ : own_]; }
  // Once they are written: keeps them, and brings in each row's `tokens`, or without them all of its
  // request's.
  void share(const Forward& pass, const std::optional<TensorView>& tokens) const;

 private:
  [[nodiscard]] bool is_divided(const Forward& pass) const { return pass[own_].shape[1] < pass.page_size(); }

  const Ranks* ranks_ = nullptr;
  CacheHandle own_;
  CacheHandle whole_;
};

}  // namespace samebits
