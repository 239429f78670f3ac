#include "core/free_memory.hpp"

#include <unistd.h>

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#include "core/gpu.hpp"
#endif

namespace samebits {

std::size_t obtainable_bytes([[maybe_unused]] Device device) {
#if SAMEBITS_HAS_CUDA
  if (device.is_cuda()) {
    const CurrentDevice current(device);
    std::size_t free = 0;
    std::size_t total = 0;
    cuda_check(cudaMemGetInfo(&free, &total), "asking for the GPU's free memory");
    return free;
  }
#endif
  return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

}  // namespace samebits
