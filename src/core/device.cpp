#include "samebits/device.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/has_cuda.hpp"
#include "core/kernel_set.hpp"
#include "samebits/error.hpp"

namespace samebits {

std::string to_string(Device device) {
  return device.is_cuda() ? fmt::format("cuda:{}", device.index) : "cpu";
}

std::string why_unusable(Device device) {
  if (!device.is_cuda()) return {};
  if (!kHasCuda) return "this build of samebits has no GPU kernels: CUDA 13's nvcc was not used to build it";
  if (gpu_count() == 0) return "no CUDA GPU was found, or its driver is older than CUDA 13";
  if (device.index < 0 || device.index >= gpu_count()) {
    return fmt::format("there is no {}: this machine has {} GPUs", to_string(device), gpu_count());
  }
  const GpuInfo& gpu = gpu_info(device.index);
  if (has_kernels_for(gpu.compute_capability)) return {};
  return fmt::format("{} ({}) is sm_{}, and this build of samebits has kernels only for {}",
                     to_string(device), gpu.name, gpu.compute_capability,
                     fmt::join(compiled_architectures(), ", "));
}

void require_usable(Device device) {
  if (const std::string reason = why_unusable(device); !reason.empty()) throw DeviceError(reason);
}

}  // namespace samebits
