// How a tall tile gets its operands. Its activations and totals fill shared memory, so each warp loads its
// own weights into registers.
#pragma once

#include <algorithm>

#include "ops/gemm/exl3/kernels/launches.hpp"
#include "ops/gemm/exl3/kernels/loading.cuh"
#include "ops/gemm/exl3/kernels/tile_sums.cuh"
#include "ops/gemm/exl3/kernels/trellis.cuh"
#include "ptx/stage_ring.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma_from_registers.cuh"

namespace samebits::exl3 {

template <int Rows>
class TallMainloop {
 public:
  static constexpr int kStageKBlocks = 1;
  static constexpr int kStageBytes = Rows * kKBlockRowBytes;
  static constexpr int kStages =
      std::min<int>(8, (224 * 1024 - sizeof(typename TileSums<Rows>::Totals)) / kStageBytes);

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

  // A k-block is decoded while the tensor core still works on the one before.
  template <class Format>
  __device__ __forceinline__ void sum_segment(const TileTask& task, int first_k_block, TileSums<Rows>& tile) {
    const RunColumn runs = runs_of(task, first_k_block);
    ptx::Fragment<Rows>& sums = tile.of_segment();
    int held = -1;
    const auto use = [&](const typename Format::Run& run, int k_block, const auto& load_more) {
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
          ptx::wgmma_step(sums, weights[i], inputs + (step + i) * ptx::kWgmmaStepBytes,
                          k_block > 0 || step + i > 0);
        }
        ptx::wgmma_commit();
        if (step == 0) load_more();
        ptx::wgmma_wait<1>();
        if (step == 0 && held >= 0 && lane_ == 0) memory_.barriers[held].empty.arrive();
      }
      held = stage_.index;
      stage_.advance(kStages);
    };
    LoadInTurns<2>::walk(
        min(p_.segments.k_blocks, task.end_k_block - first_k_block),
        [&](int k_block) { return Format::load(runs[k_block]); },
        [&] { tile.make_room(task, first_k_block); }, use);
    ptx::wgmma_wait<0>();
    sums.pin();
    if (lane_ == 0) memory_.barriers[held].empty.arrive();
  }

  static constexpr int kReaders = kMathWarps;  // That arrive once they are done with a stage.

 private:
  static constexpr int kAtOnce = 2;  // Steps in one wgmma group.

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

}  // namespace samebits::exl3
