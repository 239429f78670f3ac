#include "families/gemm/exl3_plain.hpp"
#include "ops/gemm/exl3/kernels/warp_product.cuh"

namespace samebits::contract {
namespace {

// Set at run time, since each instantiation of the kernel compiles every width.
__constant__ KBlockOrder k_block_order;

struct LoadThenUse {
  static constexpr bool kFewWarps = false;

  template <class Format>
  using Decoder = exl3::PlainDecoder<Format>;

  __device__ __forceinline__ LoadThenUse(const exl3::Weights& weights, const exl3::ColumnSegment& column,
                                         std::byte* /*ring*/)
      : runs(weights, column.first_k_block, column.tile), count(column.k_blocks) {}

  [[nodiscard]] __device__ __forceinline__ int source_of(int k_block) const {
    if (k_block == 0 || k_block_order == KBlockOrder::right) return k_block;
    if (k_block_order == KBlockOrder::skips_ahead) return min(k_block + 1, count - 1);
    return k_block == count - 1 ? k_block - 1 : k_block;
  }

  template <class Format, class Meanwhile, class Use>
  __device__ __forceinline__ void walk(const Meanwhile& meanwhile, const Use& use) const {
    meanwhile();
#pragma unroll 1
    for (int i = 0; i < count; ++i) use(Format::load(runs[source_of(i)]), i);
  }

  exl3::RunColumn runs;
  int count;
};

}  // namespace

void launch_plain_warps(KBlockOrder order, exl3::Jobs jobs, const Launch& launch) {
  cuda_check(
      cudaMemcpyToSymbolAsync(k_block_order, &order, sizeof order, 0, cudaMemcpyHostToDevice, launch.stream),
      "setting the order of k-blocks");
  constexpr int kRowTiles = kPlainWarpRows / 8;
  const auto warps = exl3::share_out_warps<kRowTiles, 1>(jobs, launch);
  launch_kernel<exl3::warp_product<LoadThenUse, exl3::AllWidths, kRowTiles, 1>>(warps.grid, launch.stream,
                                                                                warps.all);
}

}  // namespace samebits::contract
