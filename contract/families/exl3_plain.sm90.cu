#include "families/exl3_plain.hpp"
#include "ops/exl3/warp_product.cuh"

namespace samebits::contract {
namespace {

// Set at run time, since each instantiation of the kernel compiles every width.
__constant__ SlabOrder slab_order;

struct LoadThenUse {
  static __device__ __forceinline__ int source_of(int slab, int count) {
    if (slab == 0 || slab_order == SlabOrder::right) return slab;
    if (slab_order == SlabOrder::skips_ahead) return min(slab + 1, count - 1);
    return slab == count - 1 ? slab - 1 : slab;
  }

  template <class Load, class Meanwhile, class Use>
  static __device__ __forceinline__ void walk(int count, const Load& load, const Meanwhile& meanwhile,
                                              const Use& use) {
    meanwhile();
#pragma unroll 1
    for (int i = 0; i < count; ++i) use(load(source_of(i, count)), i);
  }
};

}  // namespace

void launch_plain_warps(SlabOrder order, exl3::Jobs jobs, const Launch& launch) {
  cuda_check(
      cudaMemcpyToSymbolAsync(slab_order, &order, sizeof order, 0, cudaMemcpyHostToDevice, launch.stream),
      "setting the order of slabs");
  exl3::launch_warps<LoadThenUse, exl3::AllWidths, kPlainWarpRows / 8>(jobs, launch);
}

}  // namespace samebits::contract
