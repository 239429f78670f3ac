// The EXL3 product for many rows. Persistent blocks take turns at tasks of Rows rows by 128 columns. A task
// either walks all segments and stores the output, or leaves one segment's sums for the output transform.
//
//   warps 0-7   each decodes 16 columns into wgmma's register operand, which serves all Rows rows
//   warp 8      one thread fills the ring by TMA
//
// Shared memory: [stages of activations] [stages of weights, unless tall] [f32 totals] [barriers].
// Barriers: a stage is `full` after the loader's one arrival and its bytes, and `empty` after one from each
// math thread (each math warp, if tall). Numbered barrier 1 guards the totals while they change hands.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/launch.cuh"
#include "ops/gemm/exl3/kernels/launches.hpp"
#include "ops/gemm/exl3/kernels/shared_launch.cuh"
#include "ops/gemm/exl3/kernels/tile_sums.cuh"
#include "ops/gemm/exl3/kernels/trellis.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/stage_ring.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma_from_registers.cuh"

namespace samebits::exl3 {

// From one row of eight tiles in a stage to the next. A box reaches into the next columns where it can, which
// puts the four tiles of a k-block in different banks.
SAMEBITS_HD constexpr int staged_pitch(int half_bits) {
  return std::min(kHadamardSize * half_bits + 32, int{kMaxPlainBoxBytes});
}

// Eight warps cannot hide the latency of decoding, so an SM takes two blocks where registers allow.
template <int Rows, class Group>
inline constexpr int kTilesPerSm = Rows == 32 && std::is_same_v<Group, Widths<8, 6>> ? 2 : 1;

// A short tile is bound by the count of the math warps' instructions, so the copy engine brings the weights
// too, and one barrier serves several k-blocks.
template <int Rows, class Group>
class ShortMainloop {
 public:
  static constexpr int kStageKBlocks = 2;
  static constexpr int kInputBytes = kStageKBlocks * Rows * kKBlockRowBytes;
  static constexpr int kWeightBytes = kStageKBlocks * 4 * staged_pitch(Group::kWidest);
  static constexpr int kStages =
      std::min<int>(6, (224 * 1024 / kTilesPerSm<Rows, Group> - sizeof(typename TileSums<Rows>::Totals)) /
                           (kInputBytes + kWeightBytes));
  static constexpr int kReaders = kMathThreads;  // That arrive once they are done with a stage.

  struct Memory {
    alignas(1024) std::byte inputs[kStages][kInputBytes];
    std::byte weights[kStages][kWeightBytes];
    typename TileSums<Rows>::Totals totals;
    ptx::StageBarriers barriers[kStages];
  };

  static CUtensorMap map_of(const Weights& weights) {
    const std::uint64_t stride = weights.k_block_bytes / 4;
    return make_tensor_map(
        {weights.data,
         {static_cast<std::uint64_t>(weights.column_tiles) * weights.record_bytes(), weights.k_blocks * 4U,
          1},
         {stride, stride},
         {static_cast<std::uint32_t>(staged_pitch(weights.half_bits)), kStageKBlocks * 4, 1},
         false});
  }

  __device__ __forceinline__ ShortMainloop(const TileParams& p, Memory& memory, int warp)
      : p_(p), memory_(memory), warp_(warp) {}

  // These two are for the loading thread.
  __device__ __forceinline__ void prefetch_stages(const TileTask& task) const {
    constexpr int kPrefetchedStages = 2;
    for (int i = 0; i < kPrefetchedStages; ++i)
      ptx::prefetch_box(p_.trellis, {first_unit(task), (task.first_k_block + i * kStageKBlocks) * 4, 0});
  }

  __device__ __forceinline__ void fill(int stage, const TileTask& task, int k_block) const {
    ptx::Barrier& full = memory_.barriers[stage].full;
    ptx::load_box(memory_.weights[stage], p_.trellis, {first_unit(task), k_block * 4, 0}, full,
                  p_.row_tiles.value == 1 ? ptx::Eviction::first : ptx::Eviction::normal);
    ptx::load_box(memory_.inputs[stage], p_.input, {0, task.first_row, k_block}, full);
    full.arrive_expecting(kInputBytes + kStageKBlocks * 4 * staged_pitch(p_.weights.half_bits));
  }

  __device__ __forceinline__ void prefetch_runs(const TileTask& /*task*/) const {}

  // A k-block is decoded while the tensor core still works on the one before.
  template <class Format>
  __device__ __forceinline__ void sum_segment(const TileTask& task, int first_k_block, TileSums<Rows>& tile) {
    constexpr int kPitch = staged_pitch(Format::kHalfBits);
    const std::byte* own_run = memory_.weights[0] + warp_ * Format::kRecordBytes + Format::run_offset(kPitch);
    tile.make_room(task, first_k_block);
    ptx::Fragment<Rows>& sums = tile.of_segment();
    sums = {};
    sums.pin();
    const int k_blocks = min(p_.segments.k_blocks, task.end_k_block - first_k_block);
    int left = k_blocks;
    ptx::StageBarriers* held = nullptr;
#pragma unroll 1
    do {
      ptx::StageBarriers* barriers = memory_.barriers + stage_.index;
      barriers->full.wait(stage_.lap);
      const auto load = [&](int k_block) {
        return Format::load(own_run + stage_.index * kWeightBytes + k_block * 4 * kPitch);
      };
      const auto inputs = first_stage_.skip_rows(stage_.index * kStageKBlocks * Rows);
      auto run = load(0);
#pragma unroll
      for (int k_block = 0; k_block < kStageKBlocks; ++k_block) {
        if (k_block > 0 && k_block >= left) break;
        const auto stream = Format::open(run);
        if (k_block + 1 < kStageKBlocks) run = load(k_block + 1);
#pragma unroll
        for (int step = 0; step < 4; step += kAtOnce) {
          ptx::Matrices weights[kAtOnce];
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i)
            weights[i] = Format::fragment(stream, step + i, p_.weights.codebook);
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i)
            ptx::wgmma_step(sums, weights[i],
                            inputs.skip_rows(k_block * Rows) + (step + i) * ptx::kWgmmaStepBytes, true);
          ptx::wgmma_commit();
          ptx::wgmma_wait<1>();
          if (k_block == 0 && step == 0 && left < k_blocks) held->empty.arrive();
        }
      }
      held = barriers;
      stage_.advance(kStages);
      left -= kStageKBlocks;
    } while (left > 0);
    ptx::wgmma_wait<0>();
    sums.pin();
    held->empty.arrive();
  }

 private:
  static constexpr int kAtOnce =
      2 / kTilesPerSm<Rows, Group>;  // Steps in one wgmma group, as registers allow.

  [[nodiscard]] __device__ __forceinline__ int first_unit(const TileTask& task) const {
    return task.column_block * p_.weights.half_bits * (kHadamardSize / kPlainUnit);
  }

  const TileParams& p_;
  Memory& memory_;
  int warp_;
  ptx::SwizzledRows first_stage_ = ptx::SwizzledRows::at(memory_.inputs);
  ptx::Stage stage_;
};

// A tall tile's activations and totals fill shared memory, so each warp loads its own weights into registers.
template <int Rows>
class TallMainloop {
 public:
  static constexpr int kStageKBlocks = 1;
  static constexpr int kStageBytes = Rows * kKBlockRowBytes;
  static constexpr int kStages =
      std::min<int>(8, (224 * 1024 - sizeof(typename TileSums<Rows>::Totals)) / kStageBytes);
  static constexpr int kReaders = kMathWarps;  // That arrive once they are done with a stage.

  struct Memory {
    alignas(1024) std::byte stages[kStages][kStageBytes];
    typename TileSums<Rows>::Totals totals;
    ptx::StageBarriers barriers[kStages];
  };

  static CUtensorMap map_of(const Weights& /*weights*/) { return {}; }

  __device__ __forceinline__ TallMainloop(const TileParams& p, Memory& memory, int warp)
      : p_(p), memory_(memory), warp_(warp) {}

  // These two are for the loading thread.
  __device__ __forceinline__ void prefetch_stages(const TileTask& /*task*/) const {}

  __device__ __forceinline__ void fill(int stage, const TileTask& task, int k_block) const {
    ptx::Barrier& full = memory_.barriers[stage].full;
    ptx::load_box(memory_.stages[stage], p_.input, {0, task.first_row, k_block}, full);
    full.arrive_expecting(kStageBytes);
  }

  // More would delay the task's first loads.
  __device__ __forceinline__ void prefetch_runs(const TileTask& task) const {
    if (p_.partials != nullptr)
      runs_of(task, task.first_k_block).prefetch(min(2, task.end_k_block - task.first_k_block));
  }

  template <class Format>
  __device__ __forceinline__ void sum_segment(const TileTask& task, int first_k_block, TileSums<Rows>& tile) {
    const RunColumn runs = runs_of(task, first_k_block);
    const int k_blocks = min(p_.segments.k_blocks, task.end_k_block - first_k_block);
    Batch<Format> batches[2];
    batches[0].fetch(runs, 0, k_blocks);
    tile.make_room(task, first_k_block);
    const int held = add_k_blocks(runs, k_blocks, batches, tile.of_segment());
    ptx::wgmma_wait<0>();
    tile.of_segment().pin();
    if (lane_ == 0) memory_.barriers[held].empty.arrive();
  }

 private:
  static constexpr int kAtOnce = 2;  // Steps in one wgmma group.

  // A lane's runs of neighbouring k-blocks. Past the segment's end, the last is loaded again.
  template <class Format>
  struct Batch {
    static constexpr int kSize = sizeof(typename Format::Run) <= 24 ? 2 : 1;  // As registers allow.
    typename Format::Run runs[kSize];

    __device__ __forceinline__ void fetch(const RunColumn& column, int first, int k_blocks) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) runs[i] = Format::load(column[min(first + i, k_blocks - 1)]);
    }
  };

  // A k-block is decoded while the tensor core still works on the one before. The batches take turns in
  // place, since a copy between them could land amid the wgmmas. Returns the stage that the last wgmma still
  // reads.
  template <class Format>
  __device__ __forceinline__ int add_k_blocks(const RunColumn& runs, int k_blocks,
                                              Batch<Format> (&batches)[2], ptx::Fragment<Rows>& sums) {
    constexpr int kBatch = Batch<Format>::kSize;
    int held = -1;
#pragma unroll 1
    for (int first = 0;; first += 2 * kBatch) {
#pragma unroll
      for (int place = 0; place < 2 * kBatch; ++place) {
        const int k_block = first + place;
        ptx::Barrier& full = memory_.barriers[stage_.index].full;
        const bool ready = full.has_ended(stage_.lap);
        const auto stream = Format::open(batches[place / kBatch].runs[place % kBatch]);
        const auto inputs = first_stage_.skip_rows(stage_.index * Rows);
#pragma unroll
        for (int step = 0; step < 4; step += kAtOnce) {
          ptx::Matrices weights[kAtOnce];
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i)
            weights[i] = Format::fragment(stream, step + i, p_.weights.codebook);
          if (step == 0 && !ready) full.wait(stage_.lap);
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            ptx::wgmma_step(sums, weights[i], inputs + (step + i) * ptx::kWgmmaStepBytes,
                            k_block > 0 || step + i > 0);
          }
          ptx::wgmma_commit();
          // Only once this batch has been touched: all loads share a scoreboard.
          if (step == 0 && place % kBatch == 0)
            batches[1 - place / kBatch].fetch(runs, k_block + kBatch, k_blocks);
          ptx::wgmma_wait<1>();
          if (step == 0 && held >= 0 && lane_ == 0) memory_.barriers[held].empty.arrive();
        }
        held = stage_.index;
        stage_.advance(kStages);
        if (k_block + 1 >= k_blocks) return held;
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ RunColumn runs_of(const TileTask& task, int first_k_block) const {
    return RunColumn(p_.weights, first_k_block, task.column_block * kMathWarps + warp_);
  }

  const TileParams& p_;
  Memory& memory_;
  int warp_;
  int lane_ = static_cast<int>(threadIdx.x % 32);
  ptx::SwizzledRows first_stage_ = ptx::SwizzledRows::at(memory_.stages);
  ptx::Stage stage_;
};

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
  // After taller tiles, an early start costs the call about a microsecond.
  if constexpr (Rows <= 32) ptx::allow_next_kernel();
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

// Two blocks' 18 warps put five on a scheduler, which leaves each the registers of two blocks of ten.
template <int Rows, class Group, bool Shared>
__global__ void __launch_bounds__((kTilesPerSm<Rows, Group> == 2 ? 10 * 32 : kTileThreads<kTallRows>),
                                  (kTilesPerSm<Rows, Group>))
    tile_product(const __grid_constant__ TileLaunch<Shared> all) {
  using Mainloop = TileMainloop<Rows, Group>;
  static_assert(kMathWarps * kTileSize == kHadamardSize,
                "a tile must span one block of the output transform");
  static_assert(Mainloop::kStages >= 2, "a stage is handed back only once the next is being multiplied");
  static_assert(Mainloop::kStages <= kMathWarps, "each stage needs a warp to initialise its barriers");
  static_assert(sizeof(typename Mainloop::Memory) <= kMaxSharedBytes, "the ring and the totals must fit");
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
    const int rounds = items_in_block(some, usable_sms(launch) * kTilesPerSm<Rows, Group>, 1, tasks_of);
    TileLaunch<Shared> all;
    for (const Job& job : some) {
      const auto& [problem, buffers] = job;
      const int blocks = ceil_div(tasks_of(job), rounds);
      all.add({input_map(job, Rows, Mainloop::kStageKBlocks), Mainloop::map_of(problem.weights),
               problem.weights, problem.segments, problem.out, buffers.partials, Divisor::of(row_tiles),
               Divisor::of(column_blocks_of(job)), tasks_of(job), blocks},
              blocks);
    }
    // Asking for over half of the shared memory spreads the blocks one to an SM.
    const bool spread = kTilesPerSm<Rows, Group> > 1 && static_cast<int>(all.blocks()) <= usable_sms(launch);
    const std::size_t bytes =
        std::max(sizeof(typename Mainloop::Memory), spread ? kMaxSharedBytes / 2 + 1024 : 0);
    launch_kernel<tile_product<Rows, Group, Shared>>({all.blocks(), kTileThreads<Rows>, bytes}, launch.stream,
                                                     all);
  });
}

}  // namespace samebits::exl3
