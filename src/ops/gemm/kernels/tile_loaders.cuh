// The three loading warps of the tile kernel. Each fills its part of a stage at its own pace, so the weights
// can start while the kernel before still computes the activations.
#pragma once

#include "ops/gemm/kernels/tile_params.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"

namespace samebits::gemm {

// Calls copy(offset in the stage, tensor map, corner) for the boxes of one step of a tile with `rows` rows.
template <int KBlocks, class Copy>
__device__ __forceinline__ void for_each_box(const Operand& operand, const OperandMaps& maps, int first_row,
                                             bool whole, int step, const Copy& copy) {
  if (KBlocks > 1 && whole && operand.one_box)
    return copy(0, maps.whole_tile, {0, first_row, step * KBlocks});
#pragma unroll
  for (int k_block = 0; k_block < KBlocks; ++k_block) {
    copy(k_block * operand.tile_rows * kKBlockBytes, whole ? maps.whole_tile : maps.last_tile,
         {(step * KBlocks + k_block) * kKBlockBytes, first_row, 0});
  }
}

// Run by one thread.
template <int KBlocks, bool IsWeights>
__device__ __forceinline__ void load_operand(const TileParams& p, std::byte* shared,
                                             StageBarriers* barriers) {
  const Operand& operand = IsWeights ? p.b : p.a;
  const OperandMaps& maps = IsWeights ? p.b_maps : p.a_maps;
  // The blocks that share a tile take turns to fetch a stage of it for all of them.
  const ClusterPlace place(p);
  const int first_turn = IsWeights ? place.row : place.column;
  std::uint16_t sharers = 0;
  for (int i = 0; i < operand.sharers; ++i) {
    sharers |= 1 << (IsWeights ? place.column * p.b.sharers + i : i * p.b.sharers + place.row);
  }
  Stage stage;
  int steps_taken = 0;
  if (!IsWeights && p.steps_before_next_kernel < 0) ptx::allow_next_kernel();
  if (!IsWeights || !p.constant_weights) ptx::wait_for_prior_kernels();
  Pacer pacer(p.pace, blockIdx.x);
  for_each_tile(p, [&](TileCorner tile) {
    const int first_row = IsWeights ? tile.column : tile.row;
    // Not a clamp and a comparison: ptxas 13.0 fuses those into one instruction, and inverts the comparison.
    const bool whole = first_row + operand.tile_rows <= operand.rows;
    const int rows = whole ? operand.tile_rows : max(0, operand.rows - first_row);
    const auto each_box = [&](int step, const auto& copy) {
      if (rows > 0) for_each_box<KBlocks>(operand, maps, first_row, whole, step, copy);
    };
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, ++steps_taken, stage.advance(p.stages)) {
      if (!IsWeights && steps_taken == p.steps_before_next_kernel) ptx::allow_next_kernel();
      ptx::Barrier& full = barriers[stage.index].full;
      std::byte* target = shared + stage.index * p.stage_bytes + operand.stage_offset;
      if (steps_taken >= p.stages) {
        barriers[stage.index].empty.wait(stage.lap ^ 1);
      } else if (IsWeights) {
        pacer.await_step();
      }
      if (operand.sharers == 1) {
        each_box(step, [&](int offset, const CUtensorMap& map, const ptx::BoxCorner& corner) {
          ptx::load_box(target + offset, map, corner, full, operand.eviction);
        });
      } else if ((steps_taken & (operand.sharers - 1)) == first_turn) {
        each_box(step, [&](int offset, const CUtensorMap& map, const ptx::BoxCorner& corner) {
          ptx::multicast_box(target + offset, map, corner, full, sharers, operand.eviction);
        });
      }
      full.arrive_expecting(rows * KBlocks * kKBlockBytes);
      if (const int row = (p.steps - 1 - step) * kEarlierRows;
          !IsWeights && p.prefetches_earlier && row < rows)
        ptx::prefetch_box(p.out_map, {tile.column / 2, tile.row + row, 0});
      // Keeps DRAM busy across the gap between two kernels, which the stages alone are too small for.
      if (IsWeights && steps_taken == p.stages - 1) {
#pragma unroll 1
        for (int ahead = step + 1; ahead < min(p.steps, step + 1 + p.prefetch_steps); ++ahead) {
          pacer.await_step();
          each_box(ahead, [](int, const CUtensorMap& map, const ptx::BoxCorner& corner) {
            ptx::prefetch_box(map, corner);
          });
        }
      }
    }
  });
  // The other blocks still signal these barriers, so this one must outlive their last use of each stage.
  if (!IsWeights && p.cluster > 1) {
    for (int i = 0; i < p.stages; ++i, stage.advance(p.stages))
      barriers[stage.index].empty.wait(stage.lap ^ 1);
  }
}

// The scales that one tile needs.
struct TileScales {
  int row;
  int rows;
  int column;
  int last_column;  // Of the output.
  Matrix b_scale;
  const float* second_scales = nullptr;  // The row of a second projection's, whose tile is one run.
  const int* sources = nullptr;          // The rows of a_scale, for a tile that gathers.
};

// Run by a warp, for each tile that walk(visit) visits. Scales have a ring of their own, a chunk ahead of the
// stages, and are gathered in place: they may have any row stride, and need no transposing.
template <class Tile, class Walk>
__device__ __forceinline__ void load_scales(const Pipeline& p, std::byte* chunks, StageBarriers* barriers,
                                            const Walk& walk) {
  constexpr int kRuns = Tile::kColumns / Tile::kScaleRun;
  const int lane = static_cast<int>(threadIdx.x % 32);
  const bool in_fours = p.a_scale.rows_aligned(16);
  Stage chunk;
  bool started = p.constant_weights;
  if (!started) ptx::wait_for_prior_kernels();
  walk([&](const TileScales& tile) {
    const auto weight_scales = [&](int run) {
      return tile.b_scale.row<const float>(min(tile.column + run * Tile::kScaleRun, tile.last_column) /
                                           kFp8Block);
    };
    // They come from DRAM, and each chunk would wait for its own.
    for (int block = lane * kScaleChunk; block < p.k_blocks; block += 32 * kScaleChunk) {
      ptx::prefetch_to_l2(weight_scales(0) + block);
      if (kRuns > 1) ptx::prefetch_to_l2(weight_scales(kRuns - 1) + block);
      if (Tile::kProjections > 1) ptx::prefetch_to_l2(tile.second_scales + block);
    }
#pragma unroll 1
    for (int first = 0; first < p.k_blocks; first += kScaleChunk, chunk.advance(p.scale_chunks)) {
      std::byte* lines = chunks + chunk.index * p.chunk_bytes;
      const int block = first + lane % kScaleChunk;
      barriers[chunk.index].empty.wait(chunk.lap ^ 1);
      for (int run = lane / kScaleChunk; run < kRuns && block < p.k_blocks; run += 32 / kScaleChunk) {
        ptx::copy_word_async(lines + (lane % kScaleChunk * Tile::kRunPitch + run) * 4,
                             weight_scales(run) + block);
      }
      if (Tile::kProjections > 1 && lane < kScaleChunk && block < p.k_blocks)
        ptx::copy_word_async(lines + kScaleLineBytes + lane * 4, tile.second_scales + block);
      if (started) ptx::wait_for_prior_kernels();
      started = false;
      // A lane copies one or four scales, so the warp covers 4 or 16 rows at a time.
      const int lane_bytes = in_fours ? 16 : 4;
      const int offset = lane * lane_bytes;
      const int bytes = min(lane_bytes, (p.k_blocks - first) * 4 - offset % kScaleLineBytes);
      int row = offset / kScaleLineBytes;
      const std::byte* source = p.a_scale.row(tile.row + row) + first * 4 + offset % kScaleLineBytes;
      std::byte* target = lines + kMaxScaleRuns * kScaleLineBytes + offset;
#pragma unroll 1
      for (; row < tile.rows && bytes > 0; row += lane_bytes) {
        if constexpr (Tile::kGathers)
          source = p.a_scale.row(tile.sources[tile.row + row]) + first * 4 + offset % kScaleLineBytes;
        in_fours ? ptx::copy_16_async(target, source, bytes) : ptx::copy_word_async(target, source);
        source += lane_bytes * p.a_scale.row_bytes;
        target += lane_bytes * kScaleLineBytes;
      }
      barriers[chunk.index].full.arrive_after_copies();
    }
  });
  ptx::wait_for_all_copies();
}

}  // namespace samebits::gemm
