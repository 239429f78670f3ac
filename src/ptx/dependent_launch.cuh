// Programmatic dependent launch, which hides a kernel's start behind the end of the one before it.
// Without it, as in the portable kernels, a kernel starts when the one before it has ended.
#pragma once

#include "ptx/target.cuh"

namespace samebits::ptx {

// Returns once all earlier work on the stream has finished and its writes are visible.
__device__ __forceinline__ void wait_for_prior_kernels() {
#if SAMEBITS_HOPPER_CODE
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel take free resources once every block has called this or ended.
__device__ __forceinline__ void allow_next_kernel() {
#if SAMEBITS_HOPPER_CODE
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace samebits::ptx
