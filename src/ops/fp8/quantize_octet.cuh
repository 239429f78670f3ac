// The steps that every quantizing kernel applies to its octets.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "ops/fp8/quantize_order.hpp"
#include "ops/rows/octet.cuh"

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

// Stores octet / scale as e4m3 in the columns before `width`. Vector needs rows aligned to 8 bytes.
template <bool Vector>
__device__ __forceinline__ void store_quantized(E4m3* row, int column, int width, const Octet& octet,
                                                float scale, float reciprocal) {
  std::uint32_t pairs[kOctet / 2];
#pragma unroll
  for (int i = 0; i < kOctet; i += 2) {
    pairs[i / 2] = __nv_cvt_float2_to_fp8x2({corrected_quotient(octet[i], scale, reciprocal),
                                             corrected_quotient(octet[i + 1], scale, reciprocal)},
                                            __NV_SATFINITE, __NV_E4M3);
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
