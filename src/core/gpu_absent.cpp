// core/gpu.hpp for a build without CUDA.
#include "core/gpu.hpp"
#include "samebits/error.hpp"

#if !SAMEBITS_HAS_CUDA
namespace samebits {
namespace {

[[noreturn]] void no_gpu() { throw DeviceError(why_unusable(Device::cuda())); }

}  // namespace

int gpu_count() { return 0; }
const GpuInfo& gpu_info(int /*index*/) { no_gpu(); }
void synchronize(Device device, Stream /*stream*/) { require_usable(device); }
CurrentDevice::CurrentDevice(Device device) { require_usable(device); }
CurrentDevice::~CurrentDevice() = default;

void* gpu::allocate(Device /*device*/, std::size_t /*bytes*/) { no_gpu(); }
void gpu::release(void* /*data*/) noexcept {}
void gpu::copy_rows(Device /*device*/, const Matrix& /*source*/, const Matrix& /*target*/,
                    Stream /*stream*/) {
  no_gpu();
}
void gpu::fill(Device /*device*/, void* /*data*/, std::size_t /*bytes*/, std::uint8_t /*value*/,
               Stream /*stream*/) {
  no_gpu();
}

}  // namespace samebits
#endif
