#include "engine/paged_cache.hpp"

#include <algorithm>

#include "core/portable.hpp"
#include "samebits/rope.hpp"

namespace samebits {

PagedCache::PagedCache(const Decoder& decoder, std::int64_t tokens)
    : pages_(ceil_div(tokens, kPageSize)), storage_(decoder.device()) {
  const DecoderConfig& config = decoder.config();
  const TensorView all = storage_.packed(
      decoder.dtype(), {2 * config.layers * pages_, kPageSize, config.kv_heads, config.head_size});
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    state_.layers.push_back({.keys = all.slice(0, 2 * layer * pages_, pages_),
                             .values = all.slice(0, (2 * layer + 1) * pages_, pages_)});
  }

  RopeConfig rope = config.rope;
  rope.positions = std::min(rope.positions, tokens);
  const Tensor table = make_rope_table(rope);
  state_.rope_table = storage_.packed(DType::f32, table.view().shape);
  copy(table, state_.rope_table);
}

}  // namespace samebits
