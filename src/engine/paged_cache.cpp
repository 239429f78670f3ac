#include "engine/paged_cache.hpp"

#include <algorithm>

#include "samebits/rope.hpp"

namespace samebits {

PagedCache::PagedCache(const Decoder& decoder, std::int64_t pages, std::int64_t page_size)
    : storage_(decoder.device()) {
  const DecoderConfig& config = decoder.config();
  const TensorView all = storage_.packed(
      decoder.dtype(), {2 * config.layers * pages, page_size, config.kv_heads, config.head_size});
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    state_.layers.push_back({.keys = all.slice(0, 2 * layer * pages, pages),
                             .values = all.slice(0, (2 * layer + 1) * pages, pages)});
  }

  RopeConfig rope = config.rope;
  rope.positions = std::min(rope.positions, pages * page_size);
  const Tensor table = make_rope_table(rope);
  state_.rope_table = storage_.packed(DType::f32, table.view().shape);
  copy(table, state_.rope_table);
}

std::size_t PagedCache::bytes_per_token(const Decoder& decoder) {
  const DecoderConfig& config = decoder.config();
  return 2 * config.layers * config.kv_heads * config.head_size * size_of(decoder.dtype());
}

}  // namespace samebits
