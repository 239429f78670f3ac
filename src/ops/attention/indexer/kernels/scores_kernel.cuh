// The kernel of scoring. Block (x, y) takes group x of a request's rows, and every gridDim.y-th tile of its
// keys from tile y on, so a short context under a high max_kv_length still spreads over the blocks.
#pragma once

#include <algorithm>

#include "core/launch.cuh"
#include "ops/attention/indexer/kernels/find_rows.cuh"
#include "ops/attention/indexer/kernels/score_tile.cuh"
#include "ops/attention/indexer/kernels/variants.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/barrier.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::indexer {

inline constexpr int kThreads = ptx::kWarpgroupThreads;
inline constexpr int kChunkBytes = sizeof(uint4);
inline constexpr int kKBlockBytes = kKBlockChunks * kChunkBytes;
// Eight threads copy this many consecutive keys. Pages hold a multiple of it, so they need one page.
inline constexpr int kThreadKeys = kTileBlocks * kKBlockChunks / kThreads;

static_assert(kThreadKeys == 4 && kWarpLanes / kKBlockChunks * kThreadKeys == kWarpBlocks,
              "a warp copies the keys that it multiplies");

template <int Rows, bool Wgmma>
struct Memory {
  // With a third, an SM would have no room for two blocks of its GPU's tallest tile.
  static constexpr int kStages = Rows == (Wgmma ? 64 : 16) ? 2 : 3;

  QueryTile<Rows> queries;
  KeyTile stages[kStages];
};

// Copies tiles of one request's keys from their pages. Keys from `end` on are not copied, and whatever lies
// in their place reaches only scores that are not stored.
class KeyLoader {
 public:
  __device__ KeyLoader(const Batch& batch, const Run& run, int end) : batch_(batch), run_(run), end_(end) {}

  // Apart from fetch(), so that the page table can be read a tile ahead.
  [[nodiscard]] __device__ __forceinline__ int locate(int tile_start) const {
    const int block = tile_start + first_key();
    return block < end_ ? batch_.page_of(run_, block) : 0;
  }

  // Closes a group of copies, even an empty one.
  __device__ __forceinline__ void fetch(int tile_start, int page, KeyTile& tile) const {
    const int block = tile_start + first_key();
    const int chunk = static_cast<int>(threadIdx.x % kKBlockChunks);
    if (block < end_ && batch_.has_page(page)) {
      const std::byte* source = batch_.key(page, block) + chunk * kChunkBytes;
#pragma unroll
      for (int key = 0; key < kThreadKeys; ++key) {
#pragma unroll
        for (int k_block = 0; k_block < kNumKBlocks; ++k_block) {
          ptx::copy_16_async(tile.at(k_block, first_key() + key, chunk), source + k_block * kKBlockBytes,
                             block + key < end_ ? kChunkBytes : 0);
        }
        source += batch_.cache.head_bytes;
      }
    } else if (block < end_) {
      // One k-block of NaN is enough to make each of these scores NaN.
#pragma unroll
      for (int key = 0; key < kThreadKeys; ++key)
        *tile.at(0, first_key() + key, chunk) = {~0U, ~0U, ~0U, ~0U};
    }
    ptx::commit_copies();
  }

 private:
  static __device__ int first_key() { return static_cast<int>(threadIdx.x / kKBlockChunks) * kThreadKeys; }

  const Batch& batch_;
  const Run& run_;
  int end_;
};

// The columns of absent rows keep what they held, and reach only scores that are not stored.
template <int Columns>
__device__ __forceinline__ void fetch_queries(const ScoreCall& call, const Run& run,
                                              SwizzledHeads<Columns>& tile) {
  const unsigned chunk = threadIdx.x % kKBlockChunks;
#pragma unroll 1
  for (unsigned column = threadIdx.x / kKBlockChunks; column < Columns; column += kThreads / kKBlockChunks) {
    const int row = static_cast<int>(row_of_column(column));
    if (row >= run.rows) break;
    const std::byte* source = call.q.row(run.first_row + row, head_of_column(column)) + chunk * kChunkBytes;
#pragma unroll
    for (int k_block = 0; k_block < kNumKBlocks; ++k_block) {
      ptx::copy_16_async(tile.at(k_block, column, chunk), source + k_block * kKBlockBytes, kChunkBytes);
    }
  }
}

template <int Rows>
__device__ __forceinline__ void store_scores(const ScoreCall& call, const Run& run, int tile_start,
                                             const Dots<Rows>& dots) {
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const int block = tile_start + static_cast<int>(threadIdx.x / kWarpLanes) * kWarpBlocks + lane / kQuadRows;
  const int first_row = lane % kQuadRows;
  // Rows [seeing, end) see the block: they are valid, and their context holds its last token.
  const int seeing = (block + 1) * kIndexBlockTokens - run.context;
  const int end = min(run.rows, call.batch.max_context - run.context + 1);
  auto* target = reinterpret_cast<std::byte*>(call.scores_of(run.first_row + first_row) + block);
#pragma unroll
  for (int quad = 0; quad < Rows / kQuadRows; ++quad) {
    const int row = quad * kQuadRows + first_row;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float score = score_of(dots, quad, lower);
      if (row >= seeing + lower * 8 * kIndexBlockTokens && row < end)
        reinterpret_cast<float*>(target)[lower * 8] = score;
    }
    target += kQuadRows * call.scores.row_bytes;
  }
}

__device__ __forceinline__ void store_lengths(const ScoreCall& call, const FoundRows& found, const Run& run) {
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < run.rows)
    call.length_of(run.first_row + thread) = visible_blocks(call.batch.context(run, thread));
  // There is a group for every 64 rows at least, so the blocks' threads cover the window.
  const std::int64_t row = call.batch.window_first + std::int64_t{blockIdx.x} * kThreads + thread;
  if (row < call.batch.window_end && !found.owns(static_cast<int>(row))) {
    call.length_of(static_cast<int>(row)) = visible_blocks(found.unowned_context);
  }
}

template <class Half, int Rows, bool Wgmma>
__global__ void __launch_bounds__(kThreads, Rows == 64 ? 2 : 4)
    score_blocks(const __grid_constant__ ScoreCall call) {
  constexpr int kStages = Memory<Rows, Wgmma>::kStages;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  Memory<Rows, Wgmma>& memory = *reinterpret_cast<Memory<Rows, Wgmma>*>(shared_memory);
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();

  const FoundRows found = find_rows<Rows>(call.batch, static_cast<int>(blockIdx.x));
  const Run run = found.request.part(found.skipped, Rows);
  if (blockIdx.y == 0) store_lengths(call, found, run);
  const int end = visible_blocks(call.batch.reach(run));
  const int first = static_cast<int>(blockIdx.y) * kTileBlocks;
  const int step = static_cast<int>(gridDim.y) * kTileBlocks;
  if (first >= end) return;

  const KeyLoader loader(call.batch, run, end);
  int pages[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) pages[i] = loader.locate(first + i * step);
  fetch_queries(call, run, memory.queries);
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) loader.fetch(first + i * step, pages[i], memory.stages[i]);

  int next_page = pages[kStages - 1];
  int stage = 0;
  int free_stage = kStages - 1;
  Dots<Rows> dots{};
#pragma unroll 1
  for (int start = first; start < end; start += step) {
    // Past this barrier the tile has landed, and the one before it has been multiplied.
    ptx::wait_for_copy_groups<kStages - 2>();
    if constexpr (Wgmma) ptx::publish_to_async_readers();
    if (Wgmma || start == first) {
      __syncthreads();
    } else {
      __syncwarp();
    }
    loader.fetch(start + (kStages - 1) * step, next_page, memory.stages[free_stage]);
    next_page = loader.locate(start + kStages * step);

    if constexpr (Wgmma) {
      multiply_in_warpgroup<Half>(dots, memory.stages[stage], memory.queries);
    } else {
      multiply_in_warp<Half>(dots, memory.stages[stage], memory.queries);
    }
    store_scores<Rows>(call, run, start, dots);
    free_stage = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
}

template <int Rows, bool Wgmma>
void launch_rows(const ScoreCall& call, const Schedule& schedule, const Launch& launch) {
  const int groups = max_row_groups(call.batch, Rows);
  const int tiles = std::max(ceil_div(visible_blocks(call.batch.max_context), kTileBlocks), 1);
  const int most_splits = std::clamp(schedule.blocks_per_sm * usable_sms(launch) / groups, 1, tiles);
  // The fewest that leave no block more tiles than that many would.
  const int splits = ceil_div(tiles, ceil_div(tiles, most_splits));
  const Grid grid{dim3(groups, splits), dim3(kThreads), sizeof(Memory<Rows, Wgmma>)};
  if (call.q.dtype == DType::bf16) {
    launch_kernel<score_blocks<Bf16, Rows, Wgmma>>(grid, launch.stream, call);
  } else {
    launch_kernel<score_blocks<F16, Rows, Wgmma>>(grid, launch.stream, call);
  }
}

extern template void launch_rows<16, true>(const ScoreCall&, const Schedule&, const Launch&);
extern template void launch_rows<64, true>(const ScoreCall&, const Schedule&, const Launch&);

}  // namespace samebits::indexer
