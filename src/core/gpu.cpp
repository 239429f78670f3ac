#include "core/gpu.hpp"

#if SAMEBITS_HAS_CUDA
#include <fmt/core.h>

#include <string>
#include <vector>

#include "core/cuda_check.hpp"
#include "core/dry_run.hpp"

namespace samebits {
namespace {

const std::vector<GpuInfo>& all_gpus() {
  if (const DryRun* dry_run = DryRun::active()) return dry_run->gpus;
  static const std::vector<GpuInfo> gpus = [] {
    std::vector<GpuInfo> found;
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) {
      cudaGetLastError();
      return found;
    }
    for (int index = 0; index < count; ++index) {
      cudaDeviceProp properties{};
      cuda_check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
      found.push_back(
          {properties.name, properties.major * 10 + properties.minor, properties.multiProcessorCount});
    }
    return found;
  }();
  return gpus;
}

}  // namespace

int gpu_count() { return static_cast<int>(all_gpus().size()); }

const GpuInfo& gpu_info(int index) {
  if (index < 0 || index >= gpu_count()) throw DeviceError(why_unusable(Device::cuda(index)));
  return all_gpus()[index];
}

void synchronize(Device device, Stream stream) {
  if (!device.is_cuda()) return;
  const CurrentDevice current(device);
  cuda_check(cudaStreamSynchronize(stream), "waiting for the GPU");
}

CurrentDevice::CurrentDevice(Device device) {
  if (!device.is_cuda() || DryRun::active() != nullptr) return;
  require_usable(device);
  int current = 0;
  cuda_check(cudaGetDevice(&current), "cudaGetDevice");
  // Even for the same index: it gives a new thread the context that driver calls need.
  cuda_check(cudaSetDevice(device.index), "cudaSetDevice");
  if (current != device.index) previous_ = current;
}

CurrentDevice::~CurrentDevice() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

void* gpu::allocate(Device device, std::size_t bytes) {
  const CurrentDevice current(device);
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaSuccess) return data;
  std::string message = fmt::format("allocating {} bytes on {} failed: {}", bytes, to_string(device),
                                    cudaGetErrorString(status));
  std::size_t free = 0;
  std::size_t total = 0;
  if (status == cudaErrorMemoryAllocation && cudaMemGetInfo(&free, &total) == cudaSuccess)
    message += fmt::format(", with {} of {} bytes free", free, total);
  cudaGetLastError();  // Or the caller's next launch would seem to fail.
  throw DeviceError(message);
}

void gpu::release(void* data) noexcept { cudaFree(data); }

void gpu::copy_rows(Device device, const Matrix& source, const Matrix& target, Stream stream) {
  const CurrentDevice current(device);
  const std::size_t width = source.columns * size_of(source.dtype);
  cuda_check(source.rows == 1
                 ? cudaMemcpyAsync(target.data, source.data, width, cudaMemcpyDefault, stream)
                 : cudaMemcpy2DAsync(target.data, target.row_bytes, source.data, source.row_bytes, width,
                                     source.rows, cudaMemcpyDefault, stream),
             "copying a tensor");
}

void gpu::fill(Device device, void* data, std::size_t bytes, std::uint8_t value, Stream stream) {
  const CurrentDevice current(device);
  cuda_check(cudaMemsetAsync(data, value, bytes, stream), "filling a tensor");
}

}  // namespace samebits
#endif
