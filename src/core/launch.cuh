// The one way that kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <typeinfo>

#include "core/cuda_check.hpp"
#include "core/dry_run.hpp"
#include "core/kernel_set.hpp"
#include "samebits/op.hpp"

namespace samebits {

struct Grid {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
  unsigned cluster = 1;      // Consecutive blocks along x that form a cluster.
  bool cooperative = false;  // All blocks run at once, so they may wait for each other. Not with clusters.
};

// The GPU that a variant's launch function runs on.
Device current_gpu();

// How many SMs a schedule may count on.
int usable_sms(const Launch& launch);

namespace detail {

// What is known of one kernel, with a bit for each GPU.
struct KernelState {
  std::atomic<std::uint64_t> prepared{0};
  std::atomic<std::uint64_t> waits_by_itself{0};  // It was compiled with dependent launch.
};

void launch(const void* kernel, const char* tag, KernelState& state, const Grid& grid, Stream stream,
            void** arguments);

template <class... Params>
void launch_with(void (*kernel)(Params...), const char* tag, KernelState& state, const Grid& grid,
                 Stream stream, const std::type_identity_t<Params>&... arguments) {
  const void* addresses[] = {static_cast<const void*>(&arguments)...};
  launch(reinterpret_cast<const void*>(kernel), tag, state, grid, stream, const_cast<void**>(addresses));
}

}  // namespace detail

// With Hopper's kernel set every launch is a dependent launch: the kernel may start while the one before it
// still runs, and must call ptx::wait_for_prior_kernels() before it reads or writes anything but constant
// weights.
template <auto Kernel, class... Args>
void launch_kernel(const Grid& grid, Stream stream, const Args&... args) {
  static detail::KernelState state;
  detail::launch_with(Kernel, typeid(KernelTag<Kernel>).name(), state, grid, stream, args...);
}

}  // namespace samebits
