#pragma once

#include <cstdint>

namespace samebits::ptx {

// As copy_16_async(), for 8 bytes, which pass through L1.
__device__ __forceinline__ void copy_8_async(void* target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source), "r"(bytes)
               : "memory");
}

}  // namespace samebits::ptx
