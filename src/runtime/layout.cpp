#include "runtime/layout.hpp"

#include <algorithm>
#include <utility>

#include "core/storage.hpp"

namespace samebits {

ScratchHandle Layout::Scratch::take(DType dtype, std::int64_t columns) {
  const ScratchHandle handle{dtype, columns, bytes_};
  bytes_ += Storage::aligned_columns(dtype, columns) * static_cast<std::int64_t>(size_of(dtype));
  layout_.scratch_row_bytes_ = std::max(layout_.scratch_row_bytes_, bytes_);
  return handle;
}

CacheHandle Layout::cache(const std::string& name, CachePart part) {
  const auto [place, is_new] = cache_names_.try_emplace(name, CacheHandle{cache_parts_.size()});
  if (is_new) cache_parts_.push_back(std::move(part));
  return place->second;
}

CacheHandle Layout::cache(const std::string& name, DType dtype,
                          std::function<Dims(const CacheShape&)> shape) {
  return cache(name, {.dtype = dtype, .shape = std::move(shape)});
}

ColumnsHandle Layout::columns(std::string_view buffer, const std::string& owner, DType dtype,
                              std::int64_t count) {
  const std::size_t index = std::ranges::find(buffers_, buffer, &Buffer::name) - buffers_.begin();
  if (index == buffers_.size()) buffers_.push_back({std::string(buffer), dtype});
  Buffer& shared = buffers_[index];
  const auto [place, is_new] = shared.owners.try_emplace(owner, ColumnsHandle{index, shared.columns, count});
  if (is_new) shared.columns += count;
  return place->second;
}

void Layout::reserve_quantized(std::int64_t columns) {
  quantized_columns_ = std::max(quantized_columns_, columns);
}

Work Layout::total_work() const {
  Work total;
  for (const auto& [name, work] : work_) total = total + work;
  return total;
}

const Layout::Buffer* Layout::find(std::string_view buffer) const {
  const auto found = std::ranges::find(buffers_, buffer, &Buffer::name);
  return found == buffers_.end() ? nullptr : &*found;
}

}  // namespace samebits
