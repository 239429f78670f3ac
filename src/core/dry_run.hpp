// Finding out what an op would launch, on a machine that need not have a GPU.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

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

// While one lives, its thread sees an H100 as cuda:0, and launches are noted here instead of being made. No
// tensor is touched, so views may hold made-up addresses. Only a build with CUDA has anything to launch.
class DryRun {
 public:
  DryRun() : outer_(innermost) { innermost = this; }
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun() { innermost = outer_; }

  static DryRun* active() { return innermost; }

  std::vector<KernelLaunch> launches;

 private:
  static inline thread_local DryRun* innermost = nullptr;
  DryRun* outer_;
};

}  // namespace samebits
