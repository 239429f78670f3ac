#if SAMEBITS_HAS_CUDA
#include "core/launch.cuh"

namespace samebits {
namespace {

// Returns whether the kernel waits for prior ones by itself.
bool prepare(const void* kernel, const Grid& grid, Device gpu) {
  cudaFuncAttributes attributes{};
  cuda_check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  int limit = 0;
  cuda_check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.index),
             "asking for the shared memory limit");
  cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  limit - static_cast<int>(attributes.sharedSizeBytes)),
             "raising a kernel's shared memory limit");
  // Kernels with different carve-outs cannot share an SM, which would keep the next one from starting early.
  if (grid.shared_bytes > 0) {
    cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "setting a kernel's shared memory carve-out");
  }
  return attributes.ptxVersion >= kHopperCapability;
}

}  // namespace

Device current_gpu() {
  int index = 0;
  if (DryRun::active() == nullptr) cuda_check(cudaGetDevice(&index), "cudaGetDevice");
  return Device::cuda(index);
}

int usable_sms(const Launch& launch) {
  const int all = gpu_info(current_gpu().index).sm_count;
  return launch.max_sms > 0 && launch.max_sms < all ? launch.max_sms : all;
}

void detail::launch(const void* kernel, const char* tag, KernelState& state, const Grid& grid, Stream stream,
                    void** arguments) {
  if (DryRun* dry_run = DryRun::active()) {
    return dry_run->launches.push_back({tag,
                                        {grid.blocks.x, grid.blocks.y, grid.blocks.z},
                                        grid.threads.x * grid.threads.y * grid.threads.z,
                                        grid.shared_bytes,
                                        grid.cluster});
  }
  const Device gpu = current_gpu();
  const std::uint64_t gpu_bit = std::uint64_t{1} << gpu.index;
  if ((state.prepared.load() & gpu_bit) == 0) {
    if (prepare(kernel, grid, gpu)) state.waits_by_itself |= gpu_bit;
    state.prepared |= gpu_bit;
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if ((state.waits_by_itself.load() & gpu_bit) != 0 && !is_portable(gpu)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  } else if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, stream, attributes, count};
  cuda_check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace samebits
#endif
