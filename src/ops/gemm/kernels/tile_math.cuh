// The multiplying warpgroups of the tile kernel: the orders of docs/orders/gemm.md.
#pragma once

#include "ops/gemm/kernels/tile_params.cuh"
#include "ptx/registers.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::gemm {

// A tile may be shorter than its bands of 64 rows. The rows past its height multiply whatever follows in
// shared memory; rows do not affect each other, and those are never stored.
template <class Tile>
class Multiplier {
 public:
  using Sums = ptx::Fragment<Tile::kColumns>[Tile::kRepeats];

  __device__ __forceinline__ Multiplier(const Pipeline& p, std::byte* shared, StageBarriers* barriers,
                                        int warp)
      : p_(p),
        barriers_(barriers),
        chunks_(shared + p.scale_offset),
        stages_(ptx::SwizzledRows::at(shared)),
        group_(warp / 4),
        first_row_(warp / 4 * Tile::kWarpgroupStride) {
    const int thread_row = first_row_ + warp % 4 * 16 + static_cast<int>(threadIdx.x % 32 / 4);
#pragma unroll
    for (int i = 0; i < 2 * Tile::kRepeats; ++i) {
      const int row = min(thread_row + i / 2 * Tile::kBandStride + i % 2 * 8, p.tile_rows - 1);
      scale_offsets_[i] = ptx::computed_once((kMaxScaleRuns + row) * kScaleLineBytes);
    }
    const int lane = static_cast<int>(threadIdx.x % 32);
    first_empty_ = ptx::computed_once(ptx::cluster_address(&barriers->empty, lane & (p.cluster - 1)));
    first_to_release_ = static_cast<int>(ptx::computed_once(lane < p.cluster ? 0 : kMaxStages));
    if (group_ == 1) pass_turn();
  }

  // This warpgroup's first `Bands` bands of the next tile.
  template <int Bands = Tile::kRepeats>
  __device__ __forceinline__ void multiply(Sums& sums) {
    if constexpr (!Tile::kScaled) {
      sum_one_chain<Bands>(sums);
    } else {
#pragma unroll
      for (int repeat = 0; repeat < Tile::kRepeats; ++repeat) sums[repeat] = {};
      if constexpr (Tile::kOverlaps) {
        sum_blocks_overlapped(sums[0]);
      } else {
        sum_blocks_in_turns<Bands>(sums);
      }
    }
  }

  // For a tile with no rows in this warpgroup: hands back each stage as it arrives.
  __device__ __forceinline__ void skip() {
    static_assert(!Tile::kTakesTurns, "the other warpgroup would wait for its turn");
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step) {
      if (Tile::kScaled && step % kStagesInChunk == 0) {
        await_scales();
        release_scales();
      }
      const int current = stage_.index;
      barriers_[current].full.wait(stage_.lap);
      advance();
      __syncwarp();
      release(current);
    }
  }

 private:
  using Input = typename Tile::Input;
  using Sum = ptx::Fragment<Tile::kColumns>;
  using Blocks = Sum[Tile::kNumKBlocks];
  static constexpr int kStagesInChunk = kScaleChunk / Tile::kNumKBlocks;

  template <int Count>
  struct alignas(Count >= 4 ? 16 : 4 * Count) Floats {
    float at[Count];
  };
  struct Scales {
    Floats<Tile::kNumKBlocks> rows[2];
    Floats<Tile::kNumKBlocks * Tile::kRunPitch> runs;
  };

  struct Pending {
    Blocks blocks;
    Scales scales;
  };

  // 16 bits: the tensor core carries the sum from the first step to the last.
  template <int Bands>
  __device__ __forceinline__ void sum_one_chain(Sums& sums) {
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step) {
      await_stage();
      publish_gathered_rows();
      ptx::wgmma_fence();
#pragma unroll
      for (int k_block = 0; k_block < Tile::kNumKBlocks; ++k_block) {
#pragma unroll
        for (int repeat = 0; repeat < Bands; ++repeat) {
          ptx::wgmma_k_block<Input>(sums[repeat], a_rows(k_block, repeat), b_rows(k_block, repeat),
                                    step > 0 || k_block > 0);
        }
      }
      ptx::wgmma_commit();
      finish_previous_stage();
    }
    finish_all_stages();
#pragma unroll
    for (int repeat = 0; repeat < Bands; ++repeat) sums[repeat].pin();
  }

  // FP8: a chain from zero for each K block, then sum = fma(a_scale * b_scale, block, sum).
  // With registers for two stages' blocks, the tensor core works on one while the other is added. ptxas
  // serialises wgmma unless each buffer has one name on every path, hence the spelled-out pairs.
  __device__ __forceinline__ void sum_blocks_overlapped(Sum& sum) {
    static_assert(kStagesInChunk % 2 == 0, "every chunk must start on the same buffer");
    int left = p_.k_blocks;
    Pending even;
    Pending odd;
    const std::byte* chunk = await_scales();
    start_stage(even, chunk, 0);
#pragma unroll 1
    for (; left > kScaleChunk; left -= kScaleChunk) {
#pragma unroll
      for (int stage = 1; stage < kStagesInChunk; stage += 2) {
        start_stage(odd, chunk, stage);
        add_blocks(sum, even.blocks, even.scales, Tile::kNumKBlocks);
        if (stage + 1 == kStagesInChunk) {
          release_scales();
          chunk = await_scales();
        }
        start_stage(even, chunk, (stage + 1) % kStagesInChunk);
        add_blocks(sum, odd.blocks, odd.scales, Tile::kNumKBlocks);
      }
    }
    int stage = 1;
#pragma unroll 1
    for (; left > 2 * Tile::kNumKBlocks; left -= 2 * Tile::kNumKBlocks, stage += 2) {
      start_stage(odd, chunk, stage);
      add_blocks(sum, even.blocks, even.scales, Tile::kNumKBlocks);
      start_stage(even, chunk, stage + 1);
      add_blocks(sum, odd.blocks, odd.scales, Tile::kNumKBlocks);
    }
    if (left > Tile::kNumKBlocks) {
      start_stage(odd, chunk, stage);
      add_blocks(sum, even.blocks, even.scales, Tile::kNumKBlocks);
      finish_all_stages();
      add_blocks(sum, odd.blocks, odd.scales, left - Tile::kNumKBlocks);
    } else {
      finish_all_stages();
      add_blocks(sum, even.blocks, even.scales, left);
    }
    release_scales();
  }

  // Returns once the stage before is multiplied.
  __device__ __forceinline__ void start_stage(Pending& pending, const std::byte* chunk, int stage) {
    pending.scales = read_scales(chunk, stage, 0);
    await_stage();
    start_blocks(pending.blocks, 0);
    finish_previous_stage();
  }

  // Without those registers, another warpgroup has the tensor core meanwhile. That only keeps it busy if
  // nothing but the adds stands between one wgmma and the next, so all else is done while the wgmma runs.
  template <int Bands>
  __device__ __forceinline__ void sum_blocks_in_turns(Sums& sums) {
#pragma unroll 1
    for (int left = p_.k_blocks; left > 0; release_scales()) {
      const std::byte* chunk = await_scales();
#pragma unroll
      for (int i = 0; i < kStagesInChunk; ++i) {
        const int current = stage_.index;
        if (!ready_) barriers_[current].full.wait(stage_.lap);
        publish_gathered_rows();
#pragma unroll
        for (int repeat = 0; repeat < Bands; ++repeat) {
          Blocks blocks;
          await_turn();
          start_blocks(blocks, repeat);
          pass_turn();
          const Scales scales = read_scales(chunk, i, repeat);
          if (repeat == Bands - 1) advance();
          ptx::wgmma_wait<0>();
          if (repeat == Bands - 1) release(current);
          add_blocks(sums[repeat], blocks, scales, left);
        }
        left -= Tile::kNumKBlocks;
        if (left <= 0) break;
      }
    }
  }

  static __device__ __forceinline__ void publish_gathered_rows() {
    if constexpr (Tile::kGathers) ptx::publish_to_async_readers();
  }

  // Left alone, two warpgroups fall into step, and then add at the same time while the tensor core idles.
  __device__ __forceinline__ void await_turn() const {
    if constexpr (Tile::kTakesTurns) ptx::sync_numbered<2 * ptx::kWarpgroupThreads>(1 + group_);
  }

  __device__ __forceinline__ void pass_turn() const {
    if constexpr (Tile::kTakesTurns) ptx::arrive_numbered<2 * ptx::kWarpgroupThreads>(2 - group_);
  }

  __device__ __forceinline__ void start_blocks(Blocks& blocks, int repeat) {
    ptx::wgmma_fence();
#pragma unroll
    for (int k_block = 0; k_block < Tile::kNumKBlocks; ++k_block) {
      ptx::wgmma_k_block<Input>(blocks[k_block], a_rows(k_block, repeat), b_rows(k_block, repeat), false);
    }
    ptx::wgmma_commit();
  }

  // Only the first `count` blocks lie inside K.
  static __device__ __forceinline__ void add_blocks(Sum& sum, Blocks& blocks, const Scales& scales,
                                                    int count) {
#pragma unroll
    for (int k_block = 0; k_block < Tile::kNumKBlocks; ++k_block) {
      blocks[k_block].pin();
      if (k_block > 0 && k_block >= count) continue;
#pragma unroll
      for (int i = 0; i < Sum::kSize; ++i) {
        const float scale = scales.rows[i / 2 % 2].at[k_block] *
                            scales.runs.at[k_block * Tile::kRunPitch + i / 4 * 8 / Tile::kScaleRun];
        sum.values[i] = fmaf(scale, blocks[k_block].values[i], sum.values[i]);
      }
    }
    sum.pin();
  }

  __device__ __forceinline__ const std::byte* await_scales() {
    barriers_[p_.stages + chunk_.index].full.wait(chunk_.lap);
    return chunks_ + chunk_.index * p_.chunk_bytes;
  }

  [[nodiscard]] __device__ __forceinline__ Scales read_scales(const std::byte* chunk, int stage,
                                                              int repeat) const {
    const auto row = [&](int half) {
      return reinterpret_cast<const Floats<Tile::kNumKBlocks>*>(chunk +
                                                                scale_offsets_[2 * repeat + half])[stage];
    };
    const auto* runs = reinterpret_cast<const decltype(Scales::runs)*>(chunk);
    return {{row(0), row(1)}, runs[stage + repeat % Tile::kProjections * kStagesInChunk]};
  }

  __device__ __forceinline__ void release_scales() {
    barriers_[p_.stages + chunk_.index].empty.arrive();  // Each lane, for its own reads.
    chunk_.advance(p_.scale_chunks);
  }

  // Asking a barrier takes about as long as a small wgmma, so the next stage's is asked at once.
  __device__ __forceinline__ void advance() {
    stage_.advance(p_.stages);
    b_ = stages_ + stage_.index * p_.stage_bytes;
    ready_ = barriers_[stage_.index].full.has_ended(stage_.lap);
  }

  // While memory is the limit, a stage must be handed back before waiting for the next, or the ring is one
  // short.
  __device__ __forceinline__ void await_stage() {
    if (__builtin_expect(ready_, true)) return;
    finish_all_stages();
    barriers_[stage_.index].full.wait(stage_.lap);
  }

  // After committing the current stage's instructions.
  __device__ __forceinline__ void finish_previous_stage() {
    const int previous = held_;
    held_ = stage_.index;
    advance();
    ptx::wgmma_wait<1>();
    release(previous);
  }

  __device__ __forceinline__ void finish_all_stages() {
    ptx::wgmma_wait<0>();
    release(held_);
    held_ = -1;
  }

  // Any block of the cluster may fill this stage next, so lane i tells block i.
  __device__ __forceinline__ void release(int index) const {
    if (index >= first_to_release_) ptx::arrive_at(first_empty_ + index * sizeof(StageBarriers));
  }

  [[nodiscard]] __device__ __forceinline__ ptx::SwizzledRows b_rows(int k_block, int repeat) const {
    return b_.skip_rows((k_block * Tile::kProjections + repeat % Tile::kProjections) * Tile::kColumns);
  }

  [[nodiscard]] __device__ __forceinline__ ptx::SwizzledRows a_rows(int k_block, int repeat) const {
    return b_rows(Tile::kNumKBlocks, 0)
        .skip_rows(first_row_ + k_block * p_.tile_rows + repeat * Tile::kBandStride);
  }

  const Pipeline& p_;
  StageBarriers* barriers_;
  const std::byte* chunks_;
  ptx::SwizzledRows stages_;
  ptx::SwizzledRows b_ = stages_;  // In the current stage.
  int group_;
  int first_row_;
  std::uint32_t scale_offsets_[2 * Tile::kRepeats];  // Of this thread's rows, in bytes into an entry.
  Stage stage_;
  bool ready_ = false;
  std::uint32_t first_empty_;  // In the block of the cluster that this lane tells.
  int first_to_release_;       // Past the last stage for a lane that tells none.
  Stage chunk_;
  int held_ = -1;  // The stage that unfinished wgmma instructions still read.
};

}  // namespace samebits::gemm
