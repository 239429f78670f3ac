// How a short tile gets its operands. It is bound by the count of the math warps' instructions, so the copy
// engine brings the weights too, and one barrier serves several k-blocks.
#pragma once

#include <algorithm>

#include "ops/gemm/exl3/kernels/tile_sums.cuh"
#include "ops/gemm/exl3/kernels/trellis.cuh"
#include "ptx/stage_ring.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma_from_registers.cuh"

namespace samebits::exl3 {

// From one row of eight tiles in a stage to the next. A box reaches into the next columns where it can, which
// puts the four tiles of a k-block in different banks.
SAMEBITS_HD constexpr int staged_pitch(int half_bits) {
  return std::min(kHadamardSize * half_bits + 32, int{kMaxPlainBoxBytes});
}

template <int Rows, class Group>
class ShortMainloop {
 public:
  static constexpr int kStageKBlocks = 2;
  static constexpr int kInputBytes = kStageKBlocks * Rows * kKBlockRowBytes;
  static constexpr int kWeightBytes = kStageKBlocks * 4 * staged_pitch(Group::kWidest);
  static constexpr int kStages =
      std::min<int>(6, (224 * 1024 - sizeof(typename TileSums<Rows>::Totals)) / (kInputBytes + kWeightBytes));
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
  static constexpr int kAtOnce = 2;  // Steps in one wgmma group.

  [[nodiscard]] __device__ __forceinline__ int first_unit(const TileTask& task) const {
    return task.column_block * p_.weights.half_bits * (kHadamardSize / kPlainUnit);
  }

  const TileParams& p_;
  Memory& memory_;
  int warp_;
  ptx::SwizzledRows first_stage_ = ptx::SwizzledRows::at(memory_.inputs);
  ptx::Stage stage_;
};

}  // namespace samebits::exl3
