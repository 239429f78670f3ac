// The EXL3 product for many rows. Two warpgroups decode 128 weight columns into wgmma's register operand, and
// each decoded fragment serves all Rows rows of activations, which a loading warp brings in by TMA. A block
// either walks all segments, with their total in shared memory, or leaves one segment's sums for the output
// transform.
#pragma once

#include <algorithm>

#include "core/divisor.hpp"
#include "core/launch.cuh"
#include "core/tensor_map.cuh"
#include "ops/exl3/hadamard.cuh"
#include "ops/exl3/loading.cuh"
#include "ops/exl3/shared_launch.cuh"
#include "ops/exl3/stages.hpp"
#include "ops/exl3/trellis.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/registers.cuh"
#include "ptx/stage_ring.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma_from_registers.cuh"

namespace samebits::exl3 {

inline constexpr int kMathThreads = 2 * ptx::kWarpgroupThreads;
inline constexpr int kTileThreads = kMathThreads + ptx::kWarpgroupThreads;

struct TileParams {
  CUtensorMap input;
  Weights weights;
  Segments segments;
  Side out;
  float* partials;
  // Tasks count through the row tiles, then the blocks of columns, then the segments if they are split.
  Divisor row_tiles;
  Divisor column_blocks;
  int tasks;
  int prefetch_slabs;  // At the start of a task. More would delay its first loads.
  int blocks;
  int first_block = 0;
};

template <bool Shared>
using TileLaunch = SharedLaunch<TileParams, Shared ? kMaxJobs : 1>;

template <int Rows>
struct TileMemory {
  static constexpr int kStageBytes = Rows * kSlabSize * 2;
  static constexpr int kTotalBytes = Rows * kHadamardSize * 4;
  static constexpr int kStages = std::min(8, (224 * 1024 - kTotalBytes) / kStageBytes);

  alignas(1024) std::byte stages[kStages][kStageBytes];
  float totals[Rows * kHadamardSize];
  ptx::StageBarriers barriers[kStages];
};

struct TileTask {
  int first_row;
  int column_block;
  int first_slab;
  int end_slab;
  int segment;

  __device__ __forceinline__ TileTask(const TileParams& p, int task, int rows) {
    const int rest = p.row_tiles.divide(task);
    first_row = (task - rest * p.row_tiles.value) * rows;
    segment = p.column_blocks.divide(rest);
    column_block = rest - segment * p.column_blocks.value;
    first_slab = segment * p.segments.slabs;
    end_slab = p.partials != nullptr ? min(p.weights.slabs, first_slab + p.segments.slabs) : p.weights.slabs;
  }
};

template <int Rows>
class TileWorker {
 public:
  __device__ __forceinline__ TileWorker(const TileParams& p, TileMemory<Rows>& memory, int warp)
      : p_(p), memory_(memory), warp_(warp) {}

  __device__ __forceinline__ void prefetch(const TileTask& task) const {
    RunColumn(p_.weights, task.first_slab, column_tile(task))
        .prefetch(min(p_.prefetch_slabs, task.end_slab - task.first_slab));
  }

  template <class Group>
  __device__ __forceinline__ void multiply(const TileTask& task) {
    Group::template with_trellis<Rows <= 32>(p_.weights, [&]<class Format>(Format) {
#pragma unroll 1
      for (int first = task.first_slab; first < task.end_slab; first += p_.segments.slabs)
        sum_segment<Format>(task, first);
    });
  }

  __device__ __forceinline__ void store_partials(const TileTask& task) {
    const int thread = static_cast<int>(ptx::computed_once(threadIdx.x));
    const int rows = min(Rows, static_cast<int>(p_.out.rows.rows) - task.first_row);
    const std::int64_t columns = p_.weights.columns();
    const int column = thread % kBlockLanes * kOctet + thread / kBlockLanes % 2 * 4;
    float* target = p_.partials + (task.segment * p_.out.rows.rows + task.first_row) * columns +
                    task.column_block * kHadamardSize + partial_place(column);
    lay_out_by_rows(thread);
    ptx::sync_numbered<kMathThreads>(1);
#pragma unroll 4
    for (int row = warp_; row < rows; row += kMathThreads / 32) {
      *reinterpret_cast<float4*>(target + row * columns) = four_totals(row, column);
    }
    ptx::sync_numbered<kMathThreads>(1);
  }

  // The totals change hands through shared memory, so that eight lanes hold each row's 128 columns.
  __device__ __forceinline__ void store_output(const TileTask& task) {
    constexpr int kOctets = 2;
    using Columns = OutputColumns<kOctets>;
    // Otherwise its addresses would be worked out before the tasks, and take registers from them.
    const int thread = static_cast<int>(ptx::computed_once(threadIdx.x));
    const int column = thread % Columns::kLanes * kOctet;
    if (p_.segments.count > 1) add_totals();
    ptx::sync_numbered<kMathThreads>(1);
    lay_out_by_rows(thread);
    const Columns columns(p_.out, task.column_block * kHadamardSize + column);
    ptx::sync_numbered<kMathThreads>(1);
#pragma unroll 1
    for (int row = thread / Columns::kLanes; row < Rows; row += kMathThreads / Columns::kLanes) {
      Octet totals[kOctets];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        *reinterpret_cast<float4*>(totals[i / 2].values + i % 2 * 4) =
            four_totals(row, column + i / 2 * Columns::kSpacing + i % 2 * 4);
      }
      columns.finish(p_.out, task.first_row + row, totals);
    }
    ptx::sync_numbered<kMathThreads>(1);
  }

 private:
  using Sums = ptx::Fragment<Rows>;
  static constexpr int kAtOnce = 2;  // Steps in one wgmma group.
  static constexpr int kPrefetchAhead = 6;
  using Loading = LoadInTurns<2>;

  [[nodiscard]] __device__ __forceinline__ int column_tile(const TileTask& task) const {
    return task.column_block * (kHadamardSize / kTileSize) + warp_;
  }

  // Spreads both the writes by fragment and the reads by octet over all banks.
  static __device__ __forceinline__ int swizzled(int row, int column) {
    return column ^ (row & 6) * 4 ^ (column & 32) / 8;
  }

  __device__ __forceinline__ void lay_out_by_rows(int thread) {
    float* own = memory_.totals + thread % 4 * 2 * kHadamardSize;
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      own[(i / 4 * 8 + i % 2) * kHadamardSize +
          swizzled(thread % 4 * 2 + i % 2, warp_ * kTileSize + thread % 32 / 4 + i / 2 % 2 * 8)] =
          sums_.values[i];
    }
  }

  [[nodiscard]] __device__ __forceinline__ float4 four_totals(int row, int column) const {
    return *reinterpret_cast<const float4*>(memory_.totals + row * kHadamardSize + swizzled(row, column));
  }

  // A slab is decoded while the tensor core still works on the one before.
  template <class Format>
  __device__ __forceinline__ void sum_segment(const TileTask& task, int first_slab) {
    const RunColumn runs(p_.weights, first_slab, column_tile(task));
    // Even and odd runs share sectors, so one prefetch covers two slabs.
    const int ahead = kPrefetchAhead + lane_ / 4 % 2;
    const int last = task.end_slab - first_slab - 1;
    int held = -1;
    const auto load = [&](int slab) { return Format::load(runs[slab]); };
    const auto keep_last_segment = [&] {
      if (first_slab == task.first_slab) return;
      if (first_slab > p_.segments.slabs) add_totals();
#pragma unroll
      for (int i = 0; i < Sums::kSize; i += 4) {
        own_totals(i) = {sums_.values[i], sums_.values[i + 1], sums_.values[i + 2], sums_.values[i + 3]};
      }
    };
    const auto use = [&](const typename Format::Run& run, int slab, const auto& load_more) {
      ptx::Barrier& full = memory_.barriers[stage_.index].full;
      const bool ready = full.has_ended(stage_.lap);
      const auto stream = Format::open(run);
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
          ptx::wgmma_step(sums_, weights[i], inputs + (step + i) * ptx::kWgmmaStepBytes,
                          slab > 0 || step + i > 0);
        }
        ptx::wgmma_commit();
        if (step == 0) load_more();
        if (Rows <= 64 && Format::kWords != 3 && step == 2 && slab % 2 == 0)
          ptx::prefetch_to_l2(runs[min(slab + ahead, last)]);
        ptx::wgmma_wait<1>();
        if (step == 0 && held >= 0 && lane_ == 0) memory_.barriers[held].empty.arrive();
      }
      held = stage_.index;
      stage_.advance(TileMemory<Rows>::kStages);
    };
    Loading::walk(min(p_.segments.slabs, task.end_slab - first_slab), load, keep_last_segment, use);
    ptx::wgmma_wait<0>();
    sums_.pin();
    if (lane_ == 0) memory_.barriers[held].empty.arrive();
  }

  [[nodiscard]] __device__ __forceinline__ float4& own_totals(int first) const {
    return reinterpret_cast<float4*>(memory_.totals)[first / 4 * kMathThreads + threadIdx.x];
  }

  __device__ __forceinline__ void add_totals() {
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 4) {
      const float4 totals = own_totals(i);
      sums_.values[i] += totals.x;
      sums_.values[i + 1] += totals.y;
      sums_.values[i + 2] += totals.z;
      sums_.values[i + 3] += totals.w;
    }
  }

  const TileParams& p_;
  TileMemory<Rows>& memory_;
  int warp_;
  int lane_ = static_cast<int>(threadIdx.x % 32);
  ptx::SwizzledRows first_stage_ = ptx::SwizzledRows::at(memory_.stages);
  ptx::Stage stage_;
  Sums sums_;
};

template <int Rows, class Group, bool Shared>
__global__ void __launch_bounds__(kTileThreads, 1)
    tile_product(const __grid_constant__ TileLaunch<Shared> all) {
  const TileParams& p = all.own();
  using Memory = TileMemory<Rows>;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  Memory& memory = *reinterpret_cast<Memory*>(ptx::computed_once(shared_memory));
  const int warp = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x / 32), 0);
  const int first_task = all.own_block();
  const int stride = p.blocks;

  // The next kernel is never let in early: it would find room only on the few idle SMs.
  if (warp < Memory::kStages && ptx::elect_one()) {
    if (warp == 0) ptx::prefetch_tensor_map(p.input);
    memory.barriers[warp].full.init(1);
    memory.barriers[warp].empty.init(kMathThreads / 32);
    ptx::publish_barriers();
  }
  __syncthreads();

  if (warp >= kMathThreads / 32) {
    if constexpr (Rows > 128) ptx::shrink_registers<24>();
    if (warp > kMathThreads / 32 || !ptx::elect_one()) return;
    ptx::wait_for_prior_kernels();
    ptx::Stage stage;
    for (int index = first_task; index < p.tasks; index += stride) {
      const TileTask task(p, index, Rows);
#pragma unroll 1
      for (int slab = task.first_slab; slab < task.end_slab; ++slab, stage.advance(Memory::kStages)) {
        ptx::StageBarriers& barriers = memory.barriers[stage.index];
        barriers.empty.wait(stage.lap ^ 1);
        ptx::load_box(memory.stages[stage.index], p.input, {slab * kSlabSize * 2, task.first_row, 0},
                      barriers.full);
        barriers.full.arrive_expecting(Memory::kStageBytes);
      }
    }
  } else {
    if constexpr (Rows > 128) ptx::grow_registers<240>();
    TileWorker<Rows> worker(p, memory, warp);
    worker.prefetch(TileTask(p, first_task, Rows));
    ptx::wait_for_prior_kernels();
#pragma unroll 1
    for (int index = first_task; index < p.tasks; index += stride) {
      const TileTask task(p, index, Rows);
      worker.template multiply<Group>(task);
      if (index + stride < p.tasks) worker.prefetch(TileTask(p, index + stride, Rows));
      if (p.partials != nullptr) {
        worker.store_partials(task);
      } else {
        worker.store_output(task);
      }
    }
  }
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
    const int rounds = items_in_block(some, usable_sms(launch), 1, tasks_of);
    TileLaunch<Shared> all;
    for (const Job& job : some) {
      const auto& [problem, buffers] = job;
      const Matrix input{reinterpret_cast<std::byte*>(buffers.input), problem.rows(), problem.weights.depth(),
                         std::int64_t{2} * problem.weights.depth(), DType::f16};
      const int blocks = ceil_div(tasks_of(job), rounds);
      all.add({make_tensor_map(boxes_of(input, Rows, kSlabSize * 2)), problem.weights, problem.segments,
               problem.out, buffers.partials, Divisor::of(row_tiles), Divisor::of(column_blocks_of(job)),
               tasks_of(job), Rows <= 64 || buffers.partials != nullptr ? 2 : 0, blocks},
              blocks);
    }
    launch_kernel<tile_product<Rows, Group, Shared>>({all.blocks(), kTileThreads, sizeof(TileMemory<Rows>)},
                                                     launch.stream, all);
  });
}

}  // namespace samebits::exl3
