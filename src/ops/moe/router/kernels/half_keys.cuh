// Ordering keys of 16-bit logits, made two at a time: the logit's rank above, and 0xFFFF - expert below.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "ops/moe/router/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/target.cuh"

namespace samebits::router {

// rank_of() on both halves of a word.
template <class Half>
__device__ __forceinline__ std::uint32_t ranks_of_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<Half, Bf16>) {
#if SAMEBITS_HOPPER_CODE
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
#else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3F803F80), "r"(0));  // Times one, plus zero.
#endif
  } else {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  }
  std::uint32_t signs;  // Each half is filled with its sign bit.
  asm("prmt.b32 %0, %1, 0, 0xBB99;" : "=r"(signs) : "r"(pair));
  return pair ^ (signs | 0x80008000);
}

// Like load_logits() with Vector, for the experts from `first` on.
template <class Half, int Count>
__device__ __forceinline__ void load_keys(const Half* source, int first, int experts,
                                          std::uint32_t (&keys)[Count]) {
  constexpr std::uint32_t kBothHalves = 0x10001;
  constexpr std::uint32_t kPastTheEnd = (std::is_same_v<Half, Bf16> ? 0xFF80U : 0xFC00U) * kBothHalves;
  std::uint32_t pairs[Count / 2];
#pragma unroll
  for (int i = 0; i < Count; i += kVecSize) {
    uint4 vec{kPastTheEnd, kPastTheEnd, kPastTheEnd, kPastTheEnd};
    if (first + i < experts) vec = *reinterpret_cast<const uint4*>(source + i);
    std::memcpy(pairs + i / 2, &vec, sizeof vec);
  }
  const std::uint32_t first_indices = 0xFFFEFFFF - first * kBothHalves;
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const std::uint32_t ranks = ranks_of_pair<Half>(pairs[i / 2]);
    const std::uint32_t indices = first_indices - i * kBothHalves;
    keys[i] = __byte_perm(ranks, indices, 0x1054);
    keys[i + 1] = __byte_perm(ranks, indices, 0x3276);
  }
}

__device__ __forceinline__ int expert_in(std::uint32_t key) { return static_cast<int>(~key & 0xFFFF); }

template <class Half>
__device__ __forceinline__ float logit_in(std::uint32_t key) {
  return widen(Half{static_cast<std::uint16_t>(bits_of(value_of(key)) >> 16)});
}

}  // namespace samebits::router
