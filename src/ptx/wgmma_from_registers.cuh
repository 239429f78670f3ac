// wgmma with its 64-row f16 operand in registers, laid out in each warp as for mma_16x8x16.
#pragma once

#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::ptx {

// Starts one step: sum = (keep ? sum : 0) + a b^T. The registers of `a` are read until its group has
// finished.
template <int Columns>
__device__ __forceinline__ void wgmma_step(Fragment<Columns>& sum, const Matrices& a, SwizzledRows b,
                                           bool keep);

// As in wgmma.cuh, three operands must come before the accumulators; the third is spare.
#define SAMEBITS_WGMMA_STEP(columns, a_names)                                                             \
  template <>                                                                                             \
  __device__ __forceinline__ void wgmma_step(Fragment<columns>& sum, const Matrices& a, SwizzledRows b,   \
                                             bool keep) {                                                 \
    float* d = sum.values;                                                                                \
    std::uint64_t descriptor = b.descriptor();                                                            \
    int flag = keep;                                                                                      \
    int spare = 0;                                                                                        \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %1, 0; wgmma.mma_async.sync.aligned.m64n" #columns \
                 "k16.f32.f16.f16 {" SAMEBITS_NAMES_##columns "}, {" a_names "}, %0, keep, 1, 1, 0; }"    \
                 : "+l"(descriptor), "+r"(flag), "+r"(spare), SAMEBITS_BINDINGS_##columns                 \
                 : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]));                   \
  }
SAMEBITS_WGMMA_STEP(16, "%11, %12, %13, %14")
SAMEBITS_WGMMA_STEP(32, "%19, %20, %21, %22")
SAMEBITS_WGMMA_STEP(48, "%27, %28, %29, %30")
SAMEBITS_WGMMA_STEP(64, "%35, %36, %37, %38")
SAMEBITS_WGMMA_STEP(80, "%43, %44, %45, %46")
SAMEBITS_WGMMA_STEP(96, "%51, %52, %53, %54")
SAMEBITS_WGMMA_STEP(112, "%59, %60, %61, %62")
SAMEBITS_WGMMA_STEP(128, "%67, %68, %69, %70")
SAMEBITS_WGMMA_STEP(256, "%131, %132, %133, %134")
#undef SAMEBITS_WGMMA_STEP

}  // namespace samebits::ptx
