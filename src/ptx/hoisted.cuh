#pragma once

#include "ptx/registers.cuh"

namespace samebits::ptx {

// Has a global address worked out before a later wait_for_prior_kernels(). ptxas moves arithmetic past the
// wait, but not a memory instruction, so this is a prefetch under a condition that never holds.
template <class T>
__device__ __forceinline__ T* hoisted(T* address) {
  const void* kept = computed_once_global<void>(address);
  asm volatile(
      "{ .reg .pred never; setp.eq.s64 never, %0, -1; @never prefetch.global.L2 [%0]; }" ::"l"(kept));
  return static_cast<T*>(const_cast<void*>(kept));
}

// Brings a kernel's parameter into the constant cache before that wait.
template <class T>
__device__ __forceinline__ void warm_parameter(const T& parameter) {
  constexpr int kLineWords = 8;
  const auto* words = reinterpret_cast<const std::uint64_t*>(&parameter);
  std::uint64_t mixed = 0;
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(T) / sizeof(*words)); i += kLineWords) mixed ^= words[i];
  hoisted(reinterpret_cast<const std::byte*>(mixed));
}

}  // namespace samebits::ptx
