// Finding out what an op would launch, on a machine that need not have a GPU.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "samebits/device.hpp"

namespace samebits {

template <auto Kernel>
struct KernelTag {};

struct KernelLaunch {
  const char* tag;  // The mangled name of KernelTag<kernel>.
  std::array<unsigned, 3> blocks;
  unsigned threads;
  std::size_t shared_bytes;  // Dynamic.
  unsigned cluster;
};

// While one lives, its thread sees `gpu` as cuda:0, and launches are noted here instead of being made. No
// tensor is touched, so views may hold made-up addresses. Only a build with CUDA has anything to launch.
class DryRun {
 public:
  explicit DryRun(const GpuInfo& gpu = {"NVIDIA H100 80GB HBM3", 90, 132}) : gpus{gpu}, outer_(innermost) {
    innermost = this;
  }
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun() { innermost = outer_; }

  static DryRun* active() { return innermost; }

  const std::vector<GpuInfo> gpus;
  std::vector<KernelLaunch> launches;

 private:
  static inline thread_local DryRun* innermost = nullptr;
  DryRun* outer_;
};

}  // namespace samebits
