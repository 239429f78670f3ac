// The indexer's scores. Block (x, y) takes group x of a request's rows, and every gridDim.y-th tile of its
// keys from tile y on, so a short context under a high max_kv_length still spreads over the blocks.
//
//   a tile of 64 keys:  | warp 0 | warp 1 | warp 2 | warp 3 |    each copies and scores 16, for all the rows
//
// Shared memory: [the rows' queries] [2 or 3 stages of keys].
// Barriers: with wgmma, a __syncthreads() for each tile, after the wait for its copies. With mma.sync a warp
// reads only the keys that it copied, so only the first tile has one, for the queries.
#pragma once

#include <algorithm>

#include "core/launch.cuh"
#include "ops/attention/indexer/kernels/find_rows.cuh"
#include "ops/attention/indexer/kernels/variants.hpp"
#include "ops/attention/indexer/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/barrier.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::indexer {

inline constexpr int kTileBlocks = ptx::kWgmmaRows;
inline constexpr int kWarpBlocks = 16;
inline constexpr int kNumKBlocks = 2;
inline constexpr int kKBlockChunks = 8;
inline constexpr int kQuadRows = 4;

static_assert(kNumKBlocks * kKBlockChunks * kVecSize == kIndexHeadSize,
              "a head is two k-blocks of 128 bytes");

// Heads as wgmma reads them: each half in a k-block of its own, under the 128-byte swizzle.
template <int Count>
struct alignas(1024) SwizzledHeads {
  uint4 chunks[kNumKBlocks][Count][kKBlockChunks];

  __device__ __forceinline__ uint4* at(int k_block, unsigned head, unsigned chunk) {
    return &chunks[k_block][head][chunk ^ (head % kKBlockChunks)];
  }
};

using KeyTile = SwizzledHeads<kTileBlocks>;
template <int Rows>
using QueryTile = SwizzledHeads<Rows * kIndexHeads>;
template <int Rows>
using Dots = ptx::Fragment<Rows * kIndexHeads>;

// Keys are the 64-row operand, 16 to a warp. The other has a column for each head of each query row, in an
// order that leaves all four heads of a row in one thread:
//
//   column within 16     0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15
//   row within 4         0  0  1  1  2  2  3  3  0  0  1  1  2  2  3  3     = lane % 4
//   head                 0  1  0  1  0  1  0  1  2  3  2  3  2  3  2  3
SAMEBITS_HD unsigned row_of_column(unsigned column) { return column / 16 * kQuadRows + column % 8 / 2; }
SAMEBITS_HD unsigned head_of_column(unsigned column) { return column % 16 / 8 * 2 + column % 2; }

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

  static_assert(Rows % kQuadRows == 0, "four rows' heads make the 16 columns of a product");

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

// For row 4 * quad + lane % 4, and key 16 * warp + 8 * lower + lane / 4.
template <int Columns>
__device__ __forceinline__ float score_of(const ptx::Fragment<Columns>& dots, int quad, int lower) {
  const int first = 8 * quad + 2 * lower;
  return block_score(dots.values[first], dots.values[first + 1], dots.values[first + 4],
                     dots.values[first + 5]);
}

// A warp reads only its own keys, so it need not wait for the other warps' copies.
template <class Half, int Columns>
__device__ __forceinline__ void multiply_in_warp(ptx::Fragment<Columns>& dots, KeyTile& keys,
                                                 SwizzledHeads<Columns>& queries) {
  constexpr int kQuadColumns = kQuadRows * kIndexHeads;
  constexpr int kKBlockSteps = kKBlockChunks / 2;
  const unsigned lane = threadIdx.x % kWarpLanes;
  const unsigned key = threadIdx.x / kWarpLanes * kWarpBlocks + lane % 16;
  ptx::Matrices a[kNumKBlocks * kKBlockSteps];
#pragma unroll
  for (int quad = 0; quad < Columns / kQuadColumns; ++quad) {
    const unsigned column = quad * kQuadColumns + lane / 16 * 8 + lane % 8;
    // All loads come first, so that the chain of products never waits for one.
    ptx::Matrices b[kNumKBlocks * kKBlockSteps];
#pragma unroll
    for (int step = 0; step < kNumKBlocks * kKBlockSteps; ++step) {
      const int chunk = step % kKBlockSteps * 2;
      if (quad == 0) a[step] = ptx::load_matrices(keys.at(step / kKBlockSteps, key, chunk + lane / 16));
      b[step] = ptx::load_matrices(queries.at(step / kKBlockSteps, column, chunk + lane / 8 % 2));
    }
    float left[4] = {};
    float right[4] = {};
#pragma unroll
    for (int step = 0; step < kNumKBlocks * kKBlockSteps; ++step) {
      ptx::mma_16x8x16<Half>(left, a[step], b[step].pairs[0], b[step].pairs[1]);
      ptx::mma_16x8x16<Half>(right, a[step], b[step].pairs[2], b[step].pairs[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      dots.values[8 * quad + i] = left[i];
      dots.values[8 * quad + 4 + i] = right[i];
    }
  }
}

template <class Half, int Columns>
__device__ __forceinline__ void multiply_in_warpgroup(ptx::Fragment<Columns>& dots, KeyTile& keys,
                                                      SwizzledHeads<Columns>& queries) {
  dots.pin();
  ptx::wgmma_fence();
#pragma unroll
  for (int k_block = 0; k_block < kNumKBlocks; ++k_block) {
    ptx::wgmma_k_block<Half>(dots, ptx::SwizzledRows::at(keys.chunks[k_block]),
                             ptx::SwizzledRows::at(queries.chunks[k_block]), k_block > 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  dots.pin();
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
