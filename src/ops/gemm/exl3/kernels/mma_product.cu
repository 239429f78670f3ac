// Linear layers in the portable tiles.
#include <algorithm>

#include "core/launch.cuh"
#include "ops/gemm/exl3/kernels/launches.hpp"
#include "ops/gemm/exl3/kernels/mma_tile.cuh"
#include "ops/gemm/exl3/kernels/shared_launch.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::exl3 {
namespace {

struct MmaParams {
  Weights weights;
  Segments segments;
  Side out;
  Buffers buffers;
  int first_block = 0;
};

using MmaLaunch = SharedLaunch<MmaParams, kMaxJobs>;

// Blocks along x share out the columns, y is the rows, and z the segment if they are split.
template <int Rows>
__global__ void __launch_bounds__(MmaTile<Rows>::kThreads, MmaTile<Rows>::kBlocksOnSm)
    mma_product(const __grid_constant__ MmaLaunch all) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  const MmaParams& p = all.own();
  const Weights& weights = p.weights;
  const int first_column = all.own_block() * kHadamardSize;
  const int first_row = static_cast<int>(blockIdx.y) * Rows;
  const int first_k_block = static_cast<int>(blockIdx.z) * p.segments.k_blocks;
  const std::int64_t rows = p.out.rows.rows;
  const bool splits = p.buffers.partials != nullptr;
  const MmaTask task{
      .weights = weights.data + std::int64_t{first_k_block} * weights.k_block_bytes +
                 first_column * weights.half_bits,
      .input = reinterpret_cast<const std::byte*>(
          p.buffers.input + std::int64_t{first_row} * weights.depth() + first_k_block * kKBlockSize),
      .tile_row_bytes = weights.k_block_bytes / 4,
      .input_row_bytes = static_cast<std::uint32_t>(weights.depth() * 2),
      .input_k_block_bytes = kKBlockSize * 2,
      .input_is_swizzled = false,
      .rows = min(Rows, static_cast<int>(rows) - first_row),
      .k_blocks = splits ? min(p.segments.k_blocks, weights.k_blocks - first_k_block) : weights.k_blocks,
      .segment_k_blocks = p.segments.k_blocks,
      .half_bits = weights.half_bits,
      .codebook = weights.codebook};
  ptx::wait_for_prior_kernels();
  MmaTile<Rows> tile(task, ptx::computed_once(shared_memory));
  tile.multiply();

  const int column = first_column + tile.own_column();
  if (splits) {
    float* partials =
        p.buffers.partials + (blockIdx.z * rows + first_row) * weights.columns() + partial_place(column);
    return tile.store(partials, weights.columns(), partial_place(4));
  }
  const OutputColumns<1> columns(p.out, column);
  tile.for_each_row([&](int row, const float4& low, const float4& high) {
    Vec8 totals[1] = {{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}};
    if (!p.out.adds) return columns.finish(p.out, first_row + row, totals);
    const RawVec8 earlier = load_earlier(p.out, first_row + row, column);
    columns.transform(p.out, totals);
    store_sum(p.out, first_row + row, column, earlier, totals[0]);
  });
}

}  // namespace

template <int Rows>
void launch_mma_product(Jobs jobs, const Launch& launch) {
  MmaLaunch all;
  int max_half_bits = 0;
  for (const auto& [problem, buffers] : jobs) {
    all.add({problem.weights, problem.segments, problem.out, buffers},
            problem.weights.columns() / kHadamardSize);
    max_half_bits = std::max(max_half_bits, problem.weights.half_bits);
  }
  const auto& [first, buffers] = jobs.front();
  const dim3 blocks(all.blocks(), ceil_div(first.rows(), Rows),
                    buffers.partials != nullptr ? first.segments.count : 1);
  launch_kernel<mma_product<Rows>>(
      {blocks, MmaTile<Rows>::kThreads, MmaTile<Rows>::shared_bytes(max_half_bits)}, launch.stream, all);
}

template void launch_mma_product<16>(Jobs, const Launch&);
template void launch_mma_product<32>(Jobs, const Launch&);
template void launch_mma_product<64>(Jobs, const Launch&);
template void launch_mma_product<128>(Jobs, const Launch&);

}  // namespace samebits::exl3
