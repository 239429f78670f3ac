#include "core/storage.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>

#include "core/growing_tensor.hpp"
#include "samebits/error.hpp"

namespace samebits {

TensorView Storage::packed(DType dtype, const Dims& shape) {
  constexpr std::size_t kLeastMappedBytes = 1 << 18;
  TensorView view = TensorView::packed(nullptr, dtype, shape, device_);
  const std::size_t bytes = view.span_bytes();
  if (device_.is_cuda() && compact_ && bytes > 0) {
    view.data = take_from_arena(bytes);
    return view;
  }
  if (device_.is_cuda() || bytes < kLeastMappedBytes) {
    const auto tensor = std::make_shared<const Tensor>(dtype, shape, device_);
    keep(tensor, bytes);
    return *tensor;
  }
  // The heap would keep what a freed layer leaves, in holes that the next one does not fit.
  view.data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (view.data == MAP_FAILED)
    throw Error(fmt::format("allocating {} bytes on cpu failed: out of memory", bytes));
  keep(std::shared_ptr<void>(view.data, [bytes](void* data) { munmap(data, bytes); }), bytes);
  return view;
}

void* Storage::take_from_arena(std::size_t bytes) {
  constexpr std::int64_t kArenaBytes = std::int64_t{1} << 30;  // Of addresses only.
  constexpr std::int64_t kAlignment = 4096;
  const std::int64_t rounded = round_up(static_cast<std::int64_t>(bytes), kAlignment);
  if (!arena_ || arena_->rows() + rounded > arena_->view().shape[0]) {
    arena_ = std::make_shared<GrowingTensor>(DType::u8, Dims{std::max(rounded, kArenaBytes)}, device_);
    keep(arena_, 0);
  }
  const std::int64_t start = arena_->rows();
  arena_->grow_to(start + rounded);
  bytes_ += bytes;
  return arena_->view().as<std::byte>() + start;
}

}  // namespace samebits
