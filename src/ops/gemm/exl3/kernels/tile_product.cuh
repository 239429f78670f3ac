// The EXL3 product for many rows. Two warpgroups decode 128 weight columns into wgmma's register operand, and
// each decoded fragment serves all Rows rows of activations. A loading thread fills a ring of stages, whose
// contents are the mainloop's business. A block either walks all segments, with their total in shared memory,
// or leaves one segment's sums for the output transform.
#pragma once

#include <type_traits>

#include "core/launch.cuh"
#include "ops/gemm/exl3/kernels/shared_launch.cuh"
#include "ops/gemm/exl3/kernels/short_mainloop.cuh"
#include "ops/gemm/exl3/kernels/tall_mainloop.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::exl3 {

inline constexpr int kTallRows = 256;

// A tall tile's loading warp comes with a warpgroup, whose registers go to the math warps.
template <int Rows>
inline constexpr int kTileThreads = kMathThreads + (Rows == kTallRows ? ptx::kWarpgroupThreads : 32);

template <bool Shared>
using TileLaunch = SharedLaunch<TileParams, Shared ? kMaxJobs : 1>;

template <int Rows, class Group>
using TileMainloop = std::conditional_t<Rows == kTallRows, TallMainloop<Rows>, ShortMainloop<Rows, Group>>;

// For one thread. No stage holds k-blocks of two segments.
template <int Rows, class Mainloop>
__device__ __forceinline__ void load_tiles(const TileParams& p, int first_task, const Mainloop& mainloop,
                                           ptx::StageBarriers* barriers) {
  mainloop.prefetch_stages(TileTask(p, first_task, Rows));
  ptx::wait_for_prior_kernels();
  ptx::Stage stage;
  for (int index = first_task; index < p.tasks; index += p.blocks) {
    const TileTask task(p, index, Rows);
#pragma unroll 1
    for (int first = task.first_k_block; first < task.end_k_block; first += p.segments.k_blocks) {
      const int end = min(task.end_k_block, first + p.segments.k_blocks);
#pragma unroll 1
      for (int k_block = first; k_block < end;
           k_block += Mainloop::kStageKBlocks, stage.advance(Mainloop::kStages)) {
        barriers[stage.index].empty.wait(stage.lap ^ 1);
        mainloop.fill(stage.index, task, k_block);
      }
    }
  }
}

template <int Rows, class Group, class Mainloop>
__device__ __forceinline__ void multiply_tiles(const TileParams& p, int first_task, Mainloop& mainloop,
                                               TileSums<Rows> sums) {
  mainloop.prefetch_runs(TileTask(p, first_task, Rows));
  ptx::wait_for_prior_kernels();
#pragma unroll 1
  for (int index = first_task; index < p.tasks; index += p.blocks) {
    const TileTask task(p, index, Rows);
    sums.prefetch_scales(task);
    // Otherwise they would count as in use while the task before is stored.
    if constexpr (Rows != kTallRows) sums.of_segment() = {};
    Group::template with_trellis<Rows != kTallRows>(p.weights, [&]<class Format>(Format) {
#pragma unroll 1
      for (int first = task.first_k_block; first < task.end_k_block; first += p.segments.k_blocks)
        mainloop.template sum_segment<Format>(task, first, sums);
    });
    if (index + p.blocks < p.tasks) mainloop.prefetch_runs(TileTask(p, index + p.blocks, Rows));
    if (p.partials != nullptr) {
      sums.store_partials(task);
    } else {
      sums.store_output(task);
    }
  }
}

template <int Rows, class Group, bool Shared>
__global__ void __launch_bounds__(kTileThreads<kTallRows>, 1)
    tile_product(const __grid_constant__ TileLaunch<Shared> all) {
  using Mainloop = TileMainloop<Rows, Group>;
  const TileParams& p = all.own();
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& memory = *reinterpret_cast<typename Mainloop::Memory*>(ptx::computed_once(shared_memory));
  const int warp = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x / 32), 0);

  if (warp < Mainloop::kStages && ptx::elect_one()) {
    if (warp == 0) ptx::prefetch_tensor_map(p.input);
    memory.barriers[warp].full.init(1);
    memory.barriers[warp].empty.init(Mainloop::kReaders);
    ptx::publish_barriers();
  }
  __syncthreads();

  Mainloop mainloop(p, memory, warp);
  if (warp >= kMathWarps) {
    if constexpr (Rows == kTallRows) ptx::shrink_registers<24>();
    if (warp == kMathWarps && ptx::elect_one())
      load_tiles<Rows>(p, all.own_block(), mainloop, memory.barriers);
  } else {
    if constexpr (Rows == kTallRows) ptx::grow_registers<240>();
    multiply_tiles<Rows, Group>(p, all.own_block(), mainloop, TileSums<Rows>(p, memory.totals, warp));
  }
}

// In boxes of whole k-blocks, one after the other.
inline CUtensorMap input_map(const Job& job, std::uint32_t rows, std::uint32_t k_blocks) {
  const auto all_k_blocks = static_cast<std::uint64_t>(job.problem.weights.k_blocks);
  return make_tensor_map({job.buffers.input,
                          {kKBlockRowBytes, static_cast<std::uint64_t>(job.problem.rows()), all_k_blocks},
                          {all_k_blocks * kKBlockRowBytes, kKBlockRowBytes},
                          {kKBlockRowBytes, rows, k_blocks}});
}

template <int Rows, bool Shared>
void launch_tile_product(Jobs jobs, const Launch& launch) {
  const int row_tiles = ceil_div(jobs.front().problem.rows(), Rows);
  const auto column_blocks_of = [](const Job& job) { return job.problem.weights.columns() / kHadamardSize; };
  const auto tasks_of = [&](const Job& job) {
    return row_tiles * column_blocks_of(job) *
           (job.buffers.partials != nullptr ? job.problem.segments.count : 1);
  };
  for_each_width_group(jobs, Shared ? kMaxJobs : 1, [&]<class Group>(Group, Jobs some) {
    using Mainloop = TileMainloop<Rows, Group>;
    const int rounds = items_in_block(some, usable_sms(launch), 1, tasks_of);
    TileLaunch<Shared> all;
    for (const Job& job : some) {
      const auto& [problem, buffers] = job;
      const int blocks = ceil_div(tasks_of(job), rounds);
      all.add({input_map(job, Rows, Mainloop::kStageKBlocks), Mainloop::map_of(problem.weights),
               problem.weights, problem.segments, problem.out, buffers.partials, Divisor::of(row_tiles),
               Divisor::of(column_blocks_of(job)), tasks_of(job), blocks},
              blocks);
    }
    launch_kernel<tile_product<Rows, Group, Shared>>(
        {all.blocks(), kTileThreads<Rows>, sizeof(typename Mainloop::Memory)}, launch.stream, all);
  });
}

}  // namespace samebits::exl3
