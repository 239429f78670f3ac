// A tile of 64 block keys against a group of query rows: its layout in shared memory, and its product.
//
// Keys are the 64-row operand, 16 to a warp. The other has a column for each head of each query row, in an
// order that leaves all four heads of a row in one thread:
//
//   column within 16     0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15
//   row within 4         0  0  1  1  2  2  3  3  0  0  1  1  2  2  3  3     = lane % 4
//   head                 0  1  0  1  0  1  0  1  2  3  2  3  2  3  2  3
#pragma once

#include "ops/attention/indexer/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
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

SAMEBITS_HD unsigned row_of_column(unsigned column) { return column / 16 * kQuadRows + column % 8 / 2; }
SAMEBITS_HD unsigned head_of_column(unsigned column) { return column % 16 / 8 * 2 + column % 2; }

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

}  // namespace samebits::indexer
