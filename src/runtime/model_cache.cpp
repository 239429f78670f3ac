#include "runtime/model_cache.hpp"

#include <cstdint>

#include "core/gpu.hpp"

namespace samebits {
namespace {

std::size_t bytes_of(const Layout::CachePart& part, const CacheShape& shape) {
  return part.make ? 0 : part.shape(shape).product() * size_of(part.dtype);
}

}  // namespace

// One allocation holds all the parts, since the driver rounds each up.
ModelCache::ModelCache(const Layout& layout, Device device, const CacheShape& shape) : storage_(device) {
  std::vector<std::size_t> offsets{0};
  for (const Layout::CachePart& part : layout.cache_parts())
    offsets.push_back(offsets.back() + round_up(bytes_of(part, shape), kAllocationAlignment));
  auto* block = storage_.packed(DType::u8, {static_cast<std::int64_t>(offsets.back())}).as<std::byte>();
  for (const Layout::CachePart& part : layout.cache_parts()) {
    parts_.push_back(part.make ? storage_.copy_of(part.make(shape))
                               : TensorView::packed(block + offsets[parts_.size()], part.dtype,
                                                    part.shape(shape), device));
  }
}

std::size_t ModelCache::bytes_for(const Layout& layout, const CacheShape& shape) {
  std::size_t total = 0;
  for (const Layout::CachePart& part : layout.cache_parts()) total += bytes_of(part, shape);
  return total;
}

}  // namespace samebits
