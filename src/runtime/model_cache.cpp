#include "runtime/model_cache.hpp"

#include <cstdint>

namespace samebits {

ModelCache::ModelCache(const Layout& layout, Device device, const CacheShape& largest)
    : layout_(layout), page_size_(largest.page_size), division_(largest.division) {
  for (const Layout::CachePart& part : layout.cache_parts()) {
    parts_.emplace_back(part.dtype, part.shape(largest), device);
    const auto rows_for_another = [&](std::int64_t CacheShape::*count) {
      CacheShape larger = largest;
      ++(larger.*count);
      return part.make ? 0 : part.shape(larger)[0] - part.shape(largest)[0];
    };
    rows_per_state_.push_back(rows_for_another(&CacheShape::states));
    rows_per_page_.push_back(rows_for_another(&CacheShape::pages));
  }
}

void ModelCache::copy_rows(const std::vector<std::int64_t>& rows_per_item, std::int64_t from, std::int64_t to,
                           Stream stream) const {
  for (std::size_t index = 0; index < parts_.size(); ++index) {
    const TensorView& part = parts_[index].view();
    const std::int64_t rows = rows_per_item[index];
    if (rows > 0) copy(part.slice(0, from * rows, rows), part.slice(0, to * rows, rows), stream);
  }
}

void ModelCache::grow(const CacheShape& shape) {
  std::vector<std::int64_t> rows_before;
  try {
    for (const Layout::CachePart& part : layout_.cache_parts()) {
      GrowingTensor& tensor = parts_[rows_before.size()];
      rows_before.push_back(tensor.rows());
      tensor.grow_to(part.shape(shape)[0]);
      if (!part.make || tensor.rows() == rows_before.back()) continue;
      copy(part.make(shape), tensor.view().slice(0, 0, tensor.rows()));
      synchronize(tensor.view().device);
    }
  } catch (...) {
    for (std::size_t index = 0; index < rows_before.size(); ++index) parts_[index].resize(rows_before[index]);
    throw;
  }
}

std::size_t ModelCache::bytes_for(const Layout& layout, const CacheShape& shape) {
  std::size_t total = 0;
  for (const Layout::CachePart& part : layout.cache_parts())
    total += part.make ? 0 : part.shape(shape).product() * size_of(part.dtype);
  return total;
}

std::size_t ModelCache::bytes() const {
  std::size_t total = 0;
  for (const GrowingTensor& part : parts_) total += part.bytes();
  return total;
}

}  // namespace samebits
