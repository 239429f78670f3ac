// e4m3 to f16, exactly, without the conversion instruction that sm_80 lacks.
#pragma once

#include <cstdint>

#include "ptx/target.cuh"

namespace samebits::ptx {

struct F16Pairs {
  std::uint32_t low;
  std::uint32_t high;
};

// Of the two bytes that `Selector` makes into signed 16-bit integers. -0 becomes +0.
template <int Selector>
__device__ __forceinline__ std::uint32_t widen_e4m3_pair(std::uint32_t bytes) {
  constexpr std::uint32_t kFields = 0xBF80BF80;   // The sign, four bits of exponent and three of fraction.
  constexpr std::uint32_t kLargest = 0x3F003F00;  // 448 / 256.
  constexpr std::uint32_t k256 = 0x5C005C00;
  std::uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "n"(Selector));
  // The same fields mean 1/256 as much in f16, subnormals included.
  pair = pair << 7 & kFields;
  // Only the NaN code is above the largest value. The comparison then gives all ones, which is a NaN to add.
  asm("{\n"
      ".reg .b32 addend;\n"
      "abs.f16x2 addend, %0;\n"
      "set.gt.u32.f16x2 addend, addend, %1;\n"
      "fma.rn.f16x2 %0, %0, %2, addend;\n"
      "}"
      : "+r"(pair)
      : "r"(kLargest), "r"(k256));
  return pair;
}

// Bytes 0 and 1 go to `low`.
__device__ __forceinline__ F16Pairs widen_e4m3(std::uint32_t bytes) {
  return {widen_e4m3_pair<0x9180>(bytes), widen_e4m3_pair<0xB3A2>(bytes)};
}

// By that instruction where there is one, so -0 may stay.
__device__ __forceinline__ F16Pairs widen_e4m3_quickly(std::uint32_t bytes) {
#if SAMEBITS_HOPPER_CODE
  F16Pairs pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, "
      "high; }"
      : "=r"(pairs.low), "=r"(pairs.high)
      : "r"(bytes));
  return pairs;
#else
  return widen_e4m3(bytes);
#endif
}

}  // namespace samebits::ptx
