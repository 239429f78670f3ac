#include "families/gemm/exl3_plain.hpp"
#include "ops/gemm/exl3/kernels/warp_product.cuh"

namespace samebits::contract {
namespace {

// Set at run time, since each instantiation of the kernel compiles every width.
__constant__ KBlockOrder k_block_order;

struct LoadThenUse {
  static constexpr bool kFewWarps = false;

  __device__ __forceinline__ LoadThenUse(const exl3::Weights& weights, const exl3::ColumnSegment& column,
                                         std::byte* /*ring*/)
      : runs(weights, column.first_k_block, column.tile), count(column.k_blocks) {}

  [[nodiscard]] __device__ __forceinline__ int source_of(int k_block) const {
    if (k_block == 0 || k_block_order == KBlockOrder::right) return k_block;
    if (k_block_order == KBlockOrder::skips_ahead) return min(k_block + 1, count - 1);
    return k_block == count - 1 ? k_block - 1 : k_block;
  }

  exl3::RunColumn runs;
  int count;
};

// The kernel finds this beside its own two loops, by the column's type.
template <class Format, int RowTiles>
__device__ __forceinline__ void sum_column(const LoadThenUse& column, const exl3::Codebook& codebook,
                                           const uint4* (&inputs)[RowTiles], bool is_first_column,
                                           float (&sums)[RowTiles][4]) {
  const exl3::PlainDecoder<Format> decoder(codebook);
  if (is_first_column) exl3::wait_for_inputs();
#pragma unroll 1
  for (int i = 0; i < column.count; ++i)
    exl3::decode_and_multiply<Format>(decoder, Format::load(column.runs[column.source_of(i)]), inputs, i,
                                      sums);
}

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
