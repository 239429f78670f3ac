// Control over registers that the compiler does not offer.
#pragma once

#include <cstddef>
#include <cstdint>

namespace samebits::ptx {

// Hides where a value came from, so that the compiler keeps it instead of working it out again in a hot loop.
__device__ __forceinline__ std::uint32_t computed_once(std::uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The same for the address of shared memory, which costs a slow special register each time. For a whole warp.
__device__ __forceinline__ std::byte* computed_once(std::byte* shared) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(shared));
  return static_cast<std::byte*>(__cvta_shared_to_generic(__shfl_sync(0xFFFFFFFF, address, 0)));
}

// And for an address in global memory.
template <class T>
__device__ __forceinline__ const T* computed_once_global(const T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// These two move registers between warpgroups; all threads of a warpgroup call them together.
template <int Registers>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace samebits::ptx
