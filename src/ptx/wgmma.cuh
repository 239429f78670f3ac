// Hopper's asynchronous matrix instruction. All 128 threads of a warpgroup call each function together.
#pragma once

#include <cstdint>
#include <type_traits>

#include "numerics/formats.hpp"
#include "ptx/wgmma_operands.cuh"

namespace samebits::ptx {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWgmmaRows = 64;
inline constexpr int kWgmmaStepBytes = 32;  // Along K, in every format.

// A thread's share of a 64 x Columns f32 tile. Element 4g + 2h + c lies in row 16 * warp + lane / 4 + 8h and
// column 8g + 2 * (lane % 4) + c.
template <int Columns>
struct Fragment {
  static constexpr int kSize = Columns / 2;
  float values[kSize];

  // Keeps the compiler from moving reads or writes of these registers across a wait or a fence.
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

// Rows of 128 bytes in shared memory, under the 128-byte swizzle, from a 1024-byte boundary.
struct SwizzledRows {
  std::uint32_t start;  // The shared address over 16.

  static __device__ __forceinline__ SwizzledRows at(const void* rows) {
    // In a cluster, the upper bits of an address hold the block's rank.
    return {(static_cast<std::uint32_t>(__cvta_generic_to_shared(rows)) & 0x3FFFF) >> 4};
  }
  __device__ __forceinline__ SwizzledRows operator+(int bytes) const { return {start + (bytes >> 4)}; }
  [[nodiscard]] __device__ __forceinline__ SwizzledRows skip_rows(int rows) const {
    return {start + rows * 8};
  }
  [[nodiscard]] __device__ __forceinline__ std::uint64_t descriptor() const {
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    constexpr std::uint64_t kEightRowStride = std::uint64_t{1024 >> 4} << 32;
    return kSwizzle128 | kEightRowStride | start;
  }
};

namespace detail {

template <class Input, int Columns>
struct Wgmma;

// The descriptors and the flag are listed as outputs only so that their numbers come before the
// accumulators'.
#define SAMEBITS_WGMMA(Input, columns, depth_and_types, transposes)                                      \
  template <>                                                                                            \
  struct Wgmma<Input, columns> {                                                                         \
    static __device__ __forceinline__ void issue(float* d, std::uint64_t a, std::uint64_t b, int keep) { \
      asm volatile(                                                                                      \
          "{ .reg .pred keep; setp.ne.b32 keep, %2, 0; "                                                 \
          "wgmma.mma_async.sync.aligned.m64n" #columns depth_and_types " {" SAMEBITS_NAMES_##columns     \
          "}, %0, %1, keep, 1, 1" transposes "; }"                                                       \
          : "+l"(a), "+l"(b), "+r"(keep), SAMEBITS_BINDINGS_##columns);                                  \
    }                                                                                                    \
  };
#define SAMEBITS_WGMMA_FORMATS(columns)                        \
  SAMEBITS_WGMMA(E4m3, columns, "k32.f32.e4m3.e4m3", "")       \
  SAMEBITS_WGMMA(Bf16, columns, "k16.f32.bf16.bf16", ", 0, 0") \
  SAMEBITS_WGMMA(F16, columns, "k16.f32.f16.f16", ", 0, 0")
SAMEBITS_FOR_EACH_WIDTH(SAMEBITS_WGMMA_FORMATS)
#undef SAMEBITS_WGMMA_FORMATS
#undef SAMEBITS_WGMMA

}  // namespace detail

// Starts four chained steps over 128 bytes of K: sum = (keep ? sum : 0) + a b^T.
template <class Input, int Columns>
__device__ __forceinline__ void wgmma_k_block(Fragment<Columns>& sum, SwizzledRows a, SwizzledRows b,
                                              bool keep) {
#pragma unroll
  for (int offset = 0; offset < 128; offset += kWgmmaStepBytes) {
    detail::Wgmma<Input, Columns>::issue(sum.values, (a + offset).descriptor(), (b + offset).descriptor(),
                                         keep || offset > 0);
  }
}

// Orders earlier register accesses before the wgmma instructions that follow.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once at most `Pending` committed groups are unfinished.
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

}  // namespace samebits::ptx
