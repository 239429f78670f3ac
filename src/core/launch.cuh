// The one way that kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <typeinfo>

#include "core/cuda_check.hpp"
#include "core/dry_run.hpp"
#include "core/gpu.hpp"
#include "samebits/op.hpp"

namespace samebits {

struct Grid {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
  unsigned cluster = 1;      // Consecutive blocks along x that form a cluster.
  bool cooperative = false;  // All blocks run at once, so they may wait for each other. Not with clusters.
};

inline int current_gpu() {
  int index = 0;
  if (DryRun::active() == nullptr) cuda_check(cudaGetDevice(&index), "cudaGetDevice");
  return index;
}

// How many SMs a schedule may count on.
inline int usable_sms(const Launch& launch) {
  const int all = gpu_info(current_gpu()).sm_count;
  return launch.max_sms > 0 && launch.max_sms < all ? launch.max_sms : all;
}

// Every launch is a dependent launch: the kernel may start while the one before it still runs, and must call
// ptx::wait_for_prior_kernels() before it reads or writes anything but constant weights.
template <auto Kernel, class... Args>
void launch_kernel(const Grid& grid, Stream stream, const Args&... args) {
  if (DryRun* dry_run = DryRun::active()) {
    return dry_run->launches.push_back({typeid(KernelTag<Kernel>).name(),
                                        {grid.blocks.x, grid.blocks.y, grid.blocks.z},
                                        grid.threads.x * grid.threads.y * grid.threads.z,
                                        grid.shared_bytes,
                                        grid.cluster});
  }
  static std::atomic<std::uint64_t> prepared_gpus{0};
  const std::uint64_t gpu_bit = std::uint64_t{1} << current_gpu();
  if ((prepared_gpus.load() & gpu_bit) == 0) {
    cudaFuncAttributes attributes{};
    cuda_check(cudaFuncGetAttributes(&attributes, Kernel), "loading a kernel");
    cuda_check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(kMaxSharedBytes - attributes.sharedSizeBytes)),
               "raising a kernel's shared memory limit");
    // Kernels with different carve-outs cannot share an SM, which would keep the next one from starting
    // early.
    if (grid.shared_bytes > 0) {
      cuda_check(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      cudaSharedmemCarveoutMaxShared),
                 "setting a kernel's shared memory carve-out");
    }
    prepared_gpus |= gpu_bit;
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  if (grid.cooperative) {
    attributes[1].id = cudaLaunchAttributeCooperative;
    attributes[1].val.cooperative = 1;
  } else {
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes,
                                  stream,      attributes,   grid.cooperative || grid.cluster > 1 ? 2U : 1U};
  cuda_check(cudaLaunchKernelEx(&config, Kernel, args...), "launching a kernel");
}

}  // namespace samebits
