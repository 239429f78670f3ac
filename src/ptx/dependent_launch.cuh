// Programmatic dependent launch, which hides a kernel's start behind the end of the one before it.
#pragma once

namespace samebits::ptx {

// Returns once all earlier work on the stream has finished and its writes are visible.
__device__ __forceinline__ void wait_for_prior_kernels() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets the next kernel take free resources once every block has called this or ended.
__device__ __forceinline__ void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

}  // namespace samebits::ptx
