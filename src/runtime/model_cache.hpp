#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/growing_tensor.hpp"
#include "runtime/layout.hpp"

namespace samebits {

// What a model keeps of its sequences between passes: the cache parts of its layout.
class ModelCache {
 public:
  // It starts with no page and no state.
  ModelCache(const Layout& layout, Device device, const CacheShape& largest);

  // Keeps the content, and on a GPU the views. If it throws, nothing has changed.
  void grow(const CacheShape& shape);
  // Queues a copy of all that is kept for one sequence beside its pages.
  void copy_state(std::int64_t from, std::int64_t to, Stream stream) const {
    copy_rows(rows_per_state_, from, to, stream);
  }
  void copy_page(std::int64_t from, std::int64_t to, Stream stream) const {
    copy_rows(rows_per_page_, from, to, stream);
  }

  // All but the constants'. It is linear in pages and in states.
  static std::size_t bytes_for(const Layout& layout, const CacheShape& shape);
  [[nodiscard]] std::size_t bytes() const;

  [[nodiscard]] std::int64_t page_size() const { return page_size_; }
  [[nodiscard]] Division division() const { return division_; }
  const TensorView& operator[](CacheHandle part) const { return parts_[part.index].view(); }

 private:
  void copy_rows(const std::vector<std::int64_t>& rows_per_item, std::int64_t from, std::int64_t to,
                 Stream stream) const;

  const Layout& layout_;
  std::int64_t page_size_;
  Division division_;
  std::vector<GrowingTensor> parts_;
  // Of each part. It has one kind of rows, or neither if it is constant.
  std::vector<std::int64_t> rows_per_state_;
  std::vector<std::int64_t> rows_per_page_;
};

}  // namespace samebits
