#pragma once

#include "ops/rows/octet.cuh"

namespace samebits {

// What a store as bf16 or f16 and a load would give: a fused kernel's way from one step to the next.
__device__ __forceinline__ RawOctet narrowed(const Octet& octet, DType dtype) {
  const uint4 words = dtype == DType::bf16 ? narrow_octet<Bf16>(octet) : narrow_octet<F16>(octet);
  return {{words.x, words.y, words.z, words.w}};
}

}  // namespace samebits
