#include "core/host_link.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/gpu.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#endif

namespace samebits {
namespace {

std::shared_ptr<void> allocate([[maybe_unused]] Device device, std::size_t bytes) {
#if SAMEBITS_HAS_CUDA
  if (device.is_cuda()) {
    const CurrentDevice current(device);
    void* data = nullptr;
    cuda_check(cudaMallocHost(&data, bytes), fmt::format("locking {} bytes of host memory", bytes).c_str());
    return {data, cudaFreeHost};
  }
#endif
  const auto owner = std::make_shared<Tensor>(DType::u8, Dims{static_cast<std::int64_t>(bytes)});
  return {owner, owner->view().data};
}

}  // namespace

TensorView HostBuffer::view(DType dtype, const Dims& shape) {
  if (const std::size_t bytes = shape.product() * size_of(dtype); bytes > bytes_) {
    const std::size_t roomy = std::max(bytes, bytes_ + bytes_ / 2);
    memory_ = allocate(device_, roomy);
    bytes_ = roomy;
  }
  return TensorView::packed(memory_.get(), dtype, shape);
}

void queue_copy(const TensorView& source, const TensorView& target, Stream stream) {
  if (source.elements() == 0 || !(source.device.is_cuda() || target.device.is_cuda()))
    return copy(source, target, stream);
  const bool packed = source.is_packed() && target.is_packed();
  const auto rows_of = [&](const TensorView& view) {
    return as_matrix(packed ? view.reshape({view.elements()}) : view);
  };
  gpu::copy_rows(source.device.is_cuda() ? source.device : target.device, rows_of(source), rows_of(target),
                 stream);
}

}  // namespace samebits
