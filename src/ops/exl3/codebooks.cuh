// From two 16-bit states to their f16 weights, packed in a word.
#pragma once

#include <cstdint>

#include "ops/exl3/problem.hpp"
#include "ptx/target.cuh"

namespace samebits::exl3 {

__device__ __forceinline__ std::uint32_t mul1_pair(std::uint32_t low, std::uint32_t high,
                                                   bool by_differences) {
  // 0x6400 + q is the f16 number 1024 + q.
  const auto byte_sum = [](std::uint32_t state) {
    return __dp4a(state * kMul1Multiplier, 0x01010101U, 0x6400U);
  };
  std::uint32_t other = 0;
  if (by_differences && SAMEBITS_HOPPER_CODE != 0) {  // sm_120 takes five instructions over this one.
    asm("vabsdiff4.u32.u32.u32.add %0, %1, %2, %3;"
        : "=r"(other)
        : "r"(high * kMul1Multiplier), "r"(0), "r"(0x6400));
  } else {
    other = byte_sum(high);
  }
  std::uint32_t pair = __byte_perm(byte_sum(low), other, 0x5410);
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x1EEE1EEE), "r"(0xC931C931));
  return pair;
}

__device__ __forceinline__ std::uint32_t sum_pair(std::uint32_t low, std::uint32_t high,
                                                  const Codebook& codebook) {
  const auto halves = [&](std::uint32_t state) {
    std::uint32_t z;  // (x & mask) ^ bits, which the compiler would split in two.
    asm("lop3.b32 %0, %1, 0x8FFF8FFF, 0x3B603B60, 0x6A;"
        : "=r"(z)
        : "r"(state * codebook.multiplier + codebook.addend));
    return z;
  };
  std::uint32_t pair;
  const std::uint32_t a = halves(low);
  const std::uint32_t b = halves(high);
  asm("add.rn.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(__byte_perm(a, b, 0x5410)), "r"(__byte_perm(a, b, 0x7632)));
  return pair;
}

}  // namespace samebits::exl3
