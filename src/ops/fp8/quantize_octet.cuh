// The steps that every quantizing kernel applies to its octets.
#pragma once

#include <cstdint>

#include "ops/fp8/quantize_order.hpp"
#include "ops/rows/octet.cuh"
#include "ptx/target.cuh"

namespace samebits {

// The largest magnitude_bits() among the values. 16-bit values are compared two at a time, before widening.
template <int Count>
__device__ __forceinline__ std::uint32_t largest_magnitude(const RawOctet (&raw)[Count], DType dtype) {
  std::uint32_t largest = 0;
  if (dtype == DType::f32) {
#pragma unroll
    for (int i = 0; i < Count * kOctet; ++i) {
      largest = max(largest, magnitude_bits(float_from_bits(raw[i / kOctet].words[i % kOctet])));
    }
    return largest;
  }
  constexpr int kWords = kOctet / 2;
#pragma unroll
  for (int i = 0; i < Count * kWords; ++i) {
    largest = __vmaxu2(largest, raw[i / kWords].words[i % kWords] & 0x7FFF7FFF);
  }
  const auto bits = static_cast<std::uint16_t>(max(largest & 0xFFFF, largest >> 16));
  return bits_of(dtype == DType::bf16 ? widen(Bf16{bits}) : widen(F16{bits}));
}

// `low` in the low byte. CUDA's own conversion goes through float64 where a GPU lacks the instruction.
__device__ __forceinline__ std::uint16_t narrow_fp8_pair(float low, float high) {
#if SAMEBITS_HOPPER_CODE
  std::uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow<E4m3>(low).bits | narrow<E4m3>(high).bits << 8;
#endif
}

// Stores octet / scale as e4m3 in the columns before `width`. Vector needs rows aligned to 8 bytes.
template <bool Vector>
__device__ __forceinline__ void store_quantized(E4m3* row, int column, int width, const Octet& octet,
                                                float scale, float reciprocal) {
  std::uint32_t pairs[kOctet / 2];
#pragma unroll
  for (int i = 0; i < kOctet; i += 2) {
    pairs[i / 2] = narrow_fp8_pair(corrected_quotient(octet[i], scale, reciprocal),
                                   corrected_quotient(octet[i + 1], scale, reciprocal));
  }
  if constexpr (Vector) {
    if (column < width) {
      *reinterpret_cast<uint2*>(row + column) = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    }
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (column + i < width) row[column + i] = {static_cast<std::uint8_t>(pairs[i / 2] >> (i % 2 * 8))};
    }
  }
}

}  // namespace samebits
