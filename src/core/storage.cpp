#include "core/storage.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include "samebits/error.hpp"

namespace samebits {

TensorView Storage::packed(DType dtype, const Dims& shape) {
  constexpr std::size_t kLeastMappedBytes = 1 << 18;
  TensorView view = TensorView::packed(nullptr, dtype, shape, device_);
  const std::size_t bytes = view.span_bytes();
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

}  // namespace samebits
