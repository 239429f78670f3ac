#pragma once

namespace samebits::ptx {

// Starts bringing global memory into L2. Every write passes through L2, so this cannot make a later load
// stale, and is safe before wait_for_prior_kernels().
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace samebits::ptx
