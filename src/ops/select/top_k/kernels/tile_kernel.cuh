// The kernel that keeps a row in registers. A block holds one tile of it, and a cluster of blocks shares a
// row. The row's length decides on the device how many blocks take part, and whether each must walk several
// tiles in every pass.
#pragma once

#include "core/launch.cuh"
#include "ops/select/top_k/kernels/run.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::top_k {

inline constexpr int kMaxTileThreads = 1024;

// Both are powers of two, so that the kernel divides by shifting.
struct Partition {
  int log2_blocks;
  int log2_tile;  // The block's threads, times the scores of each.
};

template <int Scores, bool Clustered>
__global__ void __launch_bounds__(kMaxTileThreads) choose_in_tiles(Call call, Partition partition) {
  __shared__ Search<Clustered> search;
  __shared__ Writer::WarpCounts of_warps;
  if (!Clustered) partition.log2_blocks = 0;  // It is so already, but now the compiler knows it.
  const int thread = static_cast<int>(threadIdx.x);
  const unsigned row = blockIdx.x >> partition.log2_blocks;
  const int block = static_cast<int>(blockIdx.x - (row << partition.log2_blocks));
  ptx::allow_next_kernel();
  search.prepare();
  ptx::wait_for_prior_kernels();

  // The first block's loads do not wait for the length. Those of the others do, or short rows would cost as
  // much traffic as long ones.
  Run<Scores> run;
  const int own_first = (block << partition.log2_tile) + thread * Scores;
  if (own_first < (block == 0 ? call.width : call.length(row))) run.fetch(call, row, own_first);
  const int length = call.length(row);
  if (length <= call.chosen) {
    if (block == 0) call.choose_all(row, length, thread, static_cast<int>(blockDim.x));
    return;
  }

  const int tiles = ((length - 1) >> partition.log2_tile) + 1;
  const int blocks = min(tiles, 1 << partition.log2_blocks);
  if (block >= blocks) return;
  const int share = (((tiles - 1) >> partition.log2_blocks) + 1) << partition.log2_tile;
  const int end = min((block + 1) * share, length);
  const Rank sample = call.rank(row, max(call.chosen - thread % kWarpLanes, 0));
  if (own_first < length) run.rank(call.scores.dtype, length);
  // Calls body(first, is_live) for the thread's run in each of the block's tiles.
  const auto for_each_tile = [&](const auto& body) {
#pragma unroll 1
    for (int tile = block * share; tile < end; tile += 1 << partition.log2_tile) {
      const int first = tile + thread * Scores;
      if (first < length && first != run.first()) {
        run.fetch(call, row, first);
        run.rank(call.scores.dtype, length);
      }
      body(first, first < length);
    }
  };

  Interval interval = Interval::guess(__reduce_max_sync(kAllLanes, sample), call.chosen);
#pragma unroll 1
  while (interval.is_final == 0) {
    for_each_tile([&](int /*first*/, bool is_live) {
      if (is_live) run.count(interval, search);
    });
    interval = search.finish_pass(interval, block, blocks);
  }

  Writer writer(call.indices.row<std::int32_t>(row), interval.places, interval.before, of_warps);
  for_each_tile([&](int first, bool is_live) {
    writer.write_tile(first, is_live ? run.masks(interval) : AboveAndTied{});
  });
}

template <int Scores, bool Clustered>
void launch_tiles(const TopK& op, Partition partition, Stream stream) {
  const unsigned blocks = 1U << partition.log2_blocks;
  launch_kernel<choose_in_tiles<Scores, Clustered>>({.blocks = dim3(op.scores.shape[0] * blocks),
                                                     .threads = dim3((1U << partition.log2_tile) / Scores),
                                                     .cluster = blocks},
                                                    stream, call_of(op), partition);
}

extern template void launch_tiles<8, true>(const TopK&, Partition, Stream);
extern template void launch_tiles<16, true>(const TopK&, Partition, Stream);

}  // namespace samebits::top_k
