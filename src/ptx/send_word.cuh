#pragma once

#include <cstdint>

namespace samebits::ptx {

// Stores to a cluster_address(), and counts 4 bytes on a barrier of the same block.
__device__ __forceinline__ void send_word_to_block(std::uint32_t target, float value, std::uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :
               : "r"(target), "f"(value), "r"(barrier)
               : "memory");
}

}  // namespace samebits::ptx
