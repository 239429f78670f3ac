// Eight quantized values on their way to 16 bits.
#pragma once

#include <cstdint>

#include "numerics/formats.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/widen_e4m3.cuh"

namespace samebits {

template <class Half>
__device__ __forceinline__ uint4 widen_fp8(uint2 codes, float scale) {
  const auto scaled = [scale](std::uint32_t pair) {
    return narrow_pair<Half>(widen(F16{static_cast<std::uint16_t>(pair)}) * scale,
                             widen(F16{static_cast<std::uint16_t>(pair >> 16)}) * scale);
  };
  const ptx::F16Pairs first = ptx::widen_e4m3_quickly(codes.x);
  const ptx::F16Pairs second = ptx::widen_e4m3_quickly(codes.y);
  return {scaled(first.low), scaled(first.high), scaled(second.low), scaled(second.high)};
}

}  // namespace samebits
