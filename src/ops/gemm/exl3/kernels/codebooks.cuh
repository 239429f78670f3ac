// From two 16-bit states to their f16 weights, packed in a word.
#pragma once

#include <cstdint>

#include "ops/gemm/exl3/kernels/problem.hpp"
#include "ptx/target.cuh"

namespace samebits::exl3 {

// `summing` serves 3inst and mcg, with a Codebook's constants in registers. `mcg` has them in its
// instructions, which then read fewer registers and issue sooner.
enum class Decoder { mul1, summing, mcg };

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

// In both halves. An addition can take either half of an operand twice, so this is one instruction.
__device__ __forceinline__ std::uint32_t sum_of_halves(std::uint32_t word) {
  std::uint32_t sum;
  asm("{ .reg .b16 low, high; .reg .b32 lows, highs; mov.b32 {low, high}, %1; mov.b32 lows, {low, low}; "
      "mov.b32 highs, {high, high}; add.rn.f16x2 %0, lows, highs; }"
      : "=r"(sum)
      : "r"(word));
  return sum;
}

__device__ __forceinline__ std::uint32_t halves_to_sum(std::uint32_t state, const Codebook& codebook) {
  std::uint32_t halves;  // (x & mask) ^ bits, which the compiler would split in two.
  asm("lop3.b32 %0, %1, 0x8FFF8FFF, 0x3B603B60, 0x6A;"
      : "=r"(halves)
      : "r"(state * codebook.multiplier + codebook.addend));
  return halves;
}

// Adding each weight's halves in place trades a permute for an addition.
__device__ __forceinline__ std::uint32_t sum_pair(std::uint32_t low, std::uint32_t high,
                                                  const Codebook& codebook, bool in_place = false) {
  const std::uint32_t a = halves_to_sum(low, codebook);
  const std::uint32_t b = halves_to_sum(high, codebook);
  if (in_place) return __byte_perm(sum_of_halves(a), sum_of_halves(b), 0x5410);
  std::uint32_t pair;
  asm("add.rn.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(__byte_perm(a, b, 0x5410)), "r"(__byte_perm(a, b, 0x7632)));
  return pair;
}

}  // namespace samebits::exl3
