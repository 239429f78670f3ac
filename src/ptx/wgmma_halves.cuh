// wgmma on bf16 or f16, with the 64-row operand in registers and the other either way round in shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::ptx {

// An operand with one swizzled row for each place along K, which the PTX manual calls MN-major. A row holds
// 64 columns, and the rows of the next 64 lie PanelBytes further on.
template <int PanelBytes>
struct TransposedRows {
  SwizzledRows rows;

  [[nodiscard]] __device__ __forceinline__ std::uint64_t descriptor() const {
    return rows.descriptor() | std::uint64_t{PanelBytes >> 4} << 16;
  }
};

// Rows without a swizzle: the same 16 bytes of each are adjacent, and their next 16 lie VecBytes further on.
// If Transposed, there is a row for each place along K.
template <int VecBytes, bool Transposed>
struct UnswizzledRows {
  std::uint32_t start;

  static __device__ __forceinline__ UnswizzledRows at(const void* rows) {
    return {SwizzledRows::at(rows).start};
  }
  [[nodiscard]] __device__ __forceinline__ UnswizzledRows skip_vecs(int vecs) const {
    return {start + vecs * (VecBytes >> 4)};
  }
  [[nodiscard]] __device__ __forceinline__ std::uint64_t descriptor() const {
    constexpr std::uint64_t kVec = VecBytes >> 4;
    constexpr std::uint64_t kEightRows = 8;
    return (Transposed ? kVec << 32 | kEightRows << 16 : kEightRows << 32 | kVec << 16) + start;
  }
};

namespace detail {

template <class Rows>
inline constexpr bool kIsTransposed = !std::is_same_v<Rows, SwizzledRows>;
template <int VecBytes>
inline constexpr bool kIsTransposed<UnswizzledRows<VecBytes, false>> = false;

template <class Half, int Columns, bool Transposed>
struct HalfWgmma;

// As in wgmma.cuh, three operands must come before the accumulators; the third is spare.
#define SAMEBITS_HALF_WGMMA(Half, types, columns, transposed, a_names)                                      \
  template <>                                                                                               \
  struct HalfWgmma<Half, columns, (transposed) != 0> {                                                      \
    static __device__ __forceinline__ void issue(float* d, const Matrices& a, std::uint64_t b, int keep) {  \
      int spare = 0;                                                                                        \
      asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %1, 0; wgmma.mma_async.sync.aligned.m64n" #columns \
                   "k16.f32." types " {" SAMEBITS_NAMES_##columns "}, {" a_names                            \
                                                                  "}, %0, keep, 1, 1, " #transposed "; }"   \
                   : "+l"(b), "+r"(keep), "+r"(spare), SAMEBITS_BINDINGS_##columns                          \
                   : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]));                   \
    }                                                                                                       \
  };
#define SAMEBITS_HALF_WGMMAS(...)                     \
  SAMEBITS_HALF_WGMMA(Bf16, "bf16.bf16", __VA_ARGS__) \
  SAMEBITS_HALF_WGMMA(F16, "f16.f16", __VA_ARGS__)
SAMEBITS_HALF_WGMMAS(8, 0, "%7, %8, %9, %10")
SAMEBITS_HALF_WGMMAS(32, 0, "%19, %20, %21, %22")
SAMEBITS_HALF_WGMMAS(64, 0, "%35, %36, %37, %38")
SAMEBITS_HALF_WGMMAS(128, 1, "%67, %68, %69, %70")
SAMEBITS_HALF_WGMMAS(256, 1, "%131, %132, %133, %134")
#undef SAMEBITS_HALF_WGMMAS
#undef SAMEBITS_HALF_WGMMA

}  // namespace detail

// Starts one step: sum = (keep ? sum : 0) + a b^T, or a b for transposed rows. `a` is laid
// out in each warp as for mma_16x8x16, and is read until its group has finished.
template <class Half, int Columns, class Rows>
__device__ __forceinline__ void wgmma_half_step(Fragment<Columns>& sum, const Matrices& a, Rows b,
                                                bool keep) {
  detail::HalfWgmma<Half, Columns, detail::kIsTransposed<Rows>>::issue(sum.values, a, b.descriptor(), keep);
}

// As Fragment::pin().
template <int Count>
__device__ __forceinline__ void pin(Matrices (&operands)[Count]) {
#pragma unroll
  for (int i = 0; i < 4 * Count; ++i) asm volatile("" : "+r"(operands[i / 4].pairs[i % 4])::"memory");
}

}  // namespace samebits::ptx
