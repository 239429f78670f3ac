// Warp-wide tensor-core instructions for 16-bit types. Below, g = lane / 4 and c = lane % 4 * 2.
#pragma once

#include <cstdint>
#include <type_traits>

#include "numerics/formats.hpp"

namespace samebits::ptx {

// Four 8 x 8 matrices of 16-bit values; a lane holds columns c and c + 1 of row g of each.
struct Matrices {
  std::uint32_t pairs[4];
};

// Lanes 8i to 8i + 7 give the addresses, in shared memory, of the rows of matrix i.
__device__ __forceinline__ Matrices load_matrices(const void* row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])
               : "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
  return m;
}

__device__ __forceinline__ Matrices load_matrices_transposed(const void* row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])
               : "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
  return m;
}

// d[16 x 8] += a[16 x 16] b[8 x 16]^T. The matrices of `a` are its top left, bottom left, top right and
// bottom right; those of b its left and right. d holds columns c and c + 1 of row g, then of row g + 8.
template <class Half>
__device__ __forceinline__ void mma_16x8x16(float (&d)[4], const Matrices& a, std::uint32_t b_left,
                                            std::uint32_t b_right) {
#define SAMEBITS_MMA(type)                                                                        \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                             \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                   \
               : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b_left), \
                 "r"(b_right))
  if constexpr (std::is_same_v<Half, Bf16>) {
    SAMEBITS_MMA("bf16");
  } else {
    static_assert(std::is_same_v<Half, F16>, "FP8 must use wgmma, which rounds differently");
    SAMEBITS_MMA("f16");
  }
#undef SAMEBITS_MMA
}

// The same product of f16 values, plus a pair that is the same everywhere, rounded to f16. It returns row g's
// pair and row g + 8's.
__device__ __forceinline__ uint2 mma_16x8x16_in_f16(const Matrices& a, std::uint32_t b_left,
                                                    std::uint32_t b_right, std::uint32_t addend) {
  uint2 d;
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%8, %8};"
      : "=r"(d.x), "=r"(d.y)
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b_left), "r"(b_right),
        "r"(addend));
  return d;
}

}  // namespace samebits::ptx
