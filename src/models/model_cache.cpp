#include "models/model_cache.hpp"

#include <algorithm>

#include "samebits/rope.hpp"

namespace samebits {

ModelCache::ModelCache(const DecoderConfig& config, DType dtype, Device device, const CacheShape& shape)
    : storage_(device) {
  const std::int64_t pages = shape.pages;
  const TensorView all =
      storage_.packed(dtype, {2 * config.layers * pages, shape.page_size, config.kv_heads, config.head_size});
  for (std::int64_t layer = 0; layer < config.layers; ++layer)
    layers.push_back({.keys = all.slice(0, 2 * layer * pages, pages),
                      .values = all.slice(0, (2 * layer + 1) * pages, pages)});

  RopeConfig rope = config.rope;
  rope.positions = std::min(rope.positions, pages * shape.page_size);
  const Tensor table = make_rope_table(rope);
  rope_table = storage_.packed(DType::f32, table.view().shape);
  copy(table, rope_table);
}

std::size_t ModelCache::bytes_for(const DecoderConfig& config, DType dtype, const CacheShape& shape) {
  return 2 * config.layers * shape.pages * shape.page_size * config.kv_heads * config.head_size *
         size_of(dtype);
}

}  // namespace samebits
