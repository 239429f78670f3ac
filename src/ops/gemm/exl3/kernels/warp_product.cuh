// The EXL3 product for few rows. Each warp takes one segment of one tile column on its own, and decodes its
// weights into mma.sync.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/divisor.hpp"
#include "core/launch.cuh"
#include "ops/gemm/exl3/kernels/hadamard.cuh"
#include "ops/gemm/exl3/kernels/shared_launch.cuh"
#include "ops/gemm/exl3/kernels/warp_loaders.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/barrier.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::exl3 {

inline constexpr int kVecsInPiece = 8 * kKBlockSize / kVecSize;  // One k-block of eight rows.

inline constexpr int kMinWarps = 16;  // In a block. With more busy ones, their own loads hide DRAM's latency.

struct WarpParams {
  Side in;
  Weights weights;
  Segments segments;
  Buffers buffers;
  Divisor block_pairs;  // Pairs of transform blocks that cover any one segment.
  int tiles_in_block;
  int first_staging_warp;
  int first_block = 0;
};

// Brings a segment of RowTiles * 8 rows to shared memory, as [k-block][row tile] pieces of the fragments
// layout. `warp` counts through the `warps` that do this, a multiple of four.
template <int RowTiles>
__device__ __forceinline__ void stage_inputs(const WarpParams& p, int first_row, int first_k_block,
                                             int k_blocks, uint4* staged, int warp, int warps) {
  const int thread = warp * 32 + static_cast<int>(threadIdx.x % 32);
  const int rows = min(RowTiles * 8, static_cast<int>(p.in.rows.rows) - first_row);
  if (p.buffers.input != nullptr) {
    const int tile = thread / kVecsInPiece % RowTiles;
    const uint4* source =
        reinterpret_cast<const uint4*>(p.buffers.input) +
        (std::int64_t{first_row / 8 + tile} * p.weights.k_blocks + first_k_block) * kVecsInPiece +
        thread % kVecsInPiece;
    for (int i = thread; i < k_blocks * RowTiles * kVecsInPiece && tile * 8 + thread / 4 % 8 < rows;
         i += 32 * warps) {
      ptx::copy_16_async(staged + i, source + i / (RowTiles * kVecsInPiece) * kVecsInPiece, 16);
    }
    return ptx::wait_for_all_copies();
  }
  // A segment may start or end in the middle of a transform's block. A warp takes two blocks of one row.
  const int first_column = first_k_block / 2 * kHadamardSize;
  const int end_column = round_up(first_k_block + k_blocks, 2) * kKBlockSize;
  const Divisor pairs = p.block_pairs;
  constexpr int kAtOnce = 2;
#pragma unroll 1
  for (int first = warp; first < rows * pairs.value; first += kAtOnce * warps) {
    RawVec8 raw[kAtOnce];
    RawVec8 scales[kAtOnce];
    const auto row_of = [&](int i) { return pairs.divide(first + i * warps); };
    const auto column_of = [&](int i) {
      return first_column + ((first + i * warps - row_of(i) * pairs.value) * 32 + thread % 32) * kVecSize;
    };
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i > 0 && row_of(i) >= rows) break;
      raw[i] = load_input(p.in, first_row + row_of(i), column_of(i));
      scales[i] = load_raw<true>(p.in.scales, DType::f16, column_of(i), end_column);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i > 0 && row_of(i) >= rows) break;
      const uint4 vec = transform_input<InputLayout::fragments>(p.in, raw[i], widen(scales[i], DType::f16));
      const int k_block = column_of(i) / kKBlockSize - first_k_block;
      const int place = static_cast<int>(input_place<InputLayout::fragments>(
                            row_of(i), column_of(i) % kKBlockSize, kKBlockSize)) /
                        kVecSize;
      if (k_block >= 0 && k_block < k_blocks) staged[k_block * RowTiles * kVecsInPiece + place] = vec;
    }
  }
}

template <class Group, class Loader, int RowTiles, class Meanwhile>
__device__ __forceinline__ void sum_column(const Weights& matrix, const Loader& loader,
                                           const uint4* (&inputs)[RowTiles], const Meanwhile& meanwhile,
                                           float (&sums)[RowTiles][4]) {
  Group::template with_trellis<!std::is_same_v<Group, AllWidths>>(matrix, [&]<class Format>(Format) {
    const typename Loader::template Decoder<Format> decoder(matrix.codebook);
    loader.template walk<Format>(meanwhile, [&](const typename Format::Run& run, int k_block) {
      const auto stream = Format::open(run);
      uint4 two_steps[RowTiles];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const ptx::Matrices weights = decoder.fragment(stream, step);
#pragma unroll
        for (int i = 0; i < RowTiles; ++i) {
          if (step % 2 == 0) two_steps[i] = inputs[i][k_block * RowTiles * kVecsInPiece + step / 2 * 32];
          ptx::mma_16x8x16<F16>(sums[i], weights, step % 2 == 0 ? two_steps[i].x : two_steps[i].z,
                                step % 2 == 0 ? two_steps[i].y : two_steps[i].w);
        }
      }
    });
  });
}

template <int RowTiles>
__device__ __forceinline__ void store_partials(const WarpParams& p, int first_row, int tile,
                                               const float (&sums)[RowTiles][4]) {
  // Otherwise the addresses would be worked out before the sums, and take registers from them.
  const int lane = static_cast<int>(ptx::computed_once(threadIdx.x) % 32);
  const std::int64_t segment = ptx::computed_once(blockIdx.y);
  const int rows = static_cast<int>(p.in.rows.rows);
  float* partials = p.buffers.partials + partial_place(tile * kTileSize + lane / 4);
#pragma unroll
  for (int i = 0; i < 4 * RowTiles; ++i) {
    const int row = first_row + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < rows)
      partials[(segment * rows + row) * p.weights.columns() + partial_place(i / 2 % 2 * 8)] =
          sums[i / 4][i % 4];
  }
}

// Blocks along x share out the tile columns, y is the segment and z the rows.
template <class Loader, class Group, int RowTiles, int Capacity>
__global__ void __maxnreg__(72) warp_product(const __grid_constant__ SharedLaunch<WarpParams, Capacity> all) {
  const WarpParams& p = all.own();
  const int block = all.own_block();
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto* staged = reinterpret_cast<uint4*>(ptx::computed_once(shared_memory));
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int warp = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x / 32), 0);
  const int warps = static_cast<int>(blockDim.x / 32);
  const int first_tile = block * p.tiles_in_block + warp;
  const int end_tile = min(p.weights.column_tiles, (block + 1) * p.tiles_in_block);
  const int first_k_block = static_cast<int>(blockIdx.y) * p.segments.k_blocks;
  const int k_blocks = min(p.segments.k_blocks, p.weights.k_blocks - first_k_block);
  const int first_row = static_cast<int>(blockIdx.z) * RowTiles * 8;
  const int rows = static_cast<int>(p.in.rows.rows);

  ptx::allow_next_kernel();
  if (p.buffers.input == nullptr && static_cast<int>(threadIdx.x) < 4 * k_blocks)
    ptx::prefetch_to_l2(p.in.scales + first_k_block * kKBlockSize + threadIdx.x * 16);
  if (first_tile < end_tile)
    RunColumn(p.weights, first_k_block, first_tile)
        .prefetch(min(Loader::kFewWarps ? kPrefetchKBlocks : RowTiles, k_blocks));
  ptx::wait_for_prior_kernels();
  if (warp >= p.first_staging_warp) {
    // Unless the compiler knows that a warp's lanes agree on this, every later batch starts with a check.
    // That costs instructions, but keeps the loads at the batch's start, which is worth more to few warps.
    const int stager =
        (std::is_same_v<Loader, RegisterLoader<true>> ? static_cast<int>(threadIdx.x / 32) : warp) -
        p.first_staging_warp;
    stage_inputs<RowTiles>(p, first_row, first_k_block, k_blocks, staged, stager,
                           warps - p.first_staging_warp);
  }
  // A warp starts its first loads before it waits for the others' share of the activations.
  const auto await_inputs = [&] { ptx::meet_numbered(1, blockDim.x); };
  if (first_tile >= end_tile) await_inputs();
  std::byte* ring = reinterpret_cast<std::byte*>(staged + p.segments.k_blocks * RowTiles * kVecsInPiece) +
                    warp * RingLoader::ring_bytes(p.weights.half_bits);

#pragma unroll 1
  for (int tile = first_tile; tile < end_tile; tile += warps) {
    // Lanes of rows that do not exist read the last one that does, which costs shared memory less.
    const uint4* inputs[RowTiles];
#pragma unroll
    for (int i = 0; i < RowTiles; ++i) {
      const int row = min(i * 8 + lane / 4, rows - first_row - 1);
      inputs[i] = staged + ptx::computed_once(row / 8 * kVecsInPiece + row % 8 * 4 + lane % 4);
    }
    float sums[RowTiles][4] = {};
    sum_column<Group>(
        p.weights, Loader(p.weights, {tile, first_k_block, k_blocks}, ring), inputs,
        [&] {
          if (tile == first_tile) await_inputs();
        },
        sums);
    store_partials(p, first_row, tile, sums);
  }
}

template <int Capacity>
struct WarpLaunch {
  SharedLaunch<WarpParams, Capacity> all;
  Grid grid;
  int busy_warps;
};

template <int RowTiles, int Capacity>
WarpLaunch<Capacity> share_out_warps(Jobs jobs, const Launch& launch) {
  // An SM has registers for 28 warps.
  constexpr int kFusedWarps = 24;  // The idle ones transform the activations.
  constexpr int kMaxWarps = 28;
  const Problem& first = jobs.front().problem;
  const Segments& segments = first.segments;
  const int row_blocks = ceil_div(first.rows(), RowTiles * 8);
  const auto tiles_of = [](const Job& job) { return job.problem.weights.column_tiles; };
  // In fours, one for each of an SM's schedulers, and in even rounds.
  const int tiles_in_block =
      items_in_block(jobs, usable_sms(launch) / (row_blocks * segments.count), 4, tiles_of);
  const int busy_warps = round_up(ceil_div(tiles_in_block, ceil_div(tiles_in_block, kMaxWarps)), 4);
  const int warps = busy_warps <= 8 && jobs.front().buffers.input == nullptr
                        ? kFusedWarps
                        : std::max(busy_warps, kMinWarps);
  SharedLaunch<WarpParams, Capacity> all;
  for (const Job& job : jobs) {
    all.add({job.problem.in, job.problem.weights, segments, job.buffers,
             Divisor::of(ceil_div(segments.k_blocks + segments.k_blocks % 2, 4)), tiles_in_block,
             warps - busy_warps >= 8 ? busy_warps : 0},
            ceil_div(tiles_of(job), tiles_in_block));
  }
  return {all,
          {dim3(all.blocks(), segments.count, row_blocks), 32U * warps, staged_bytes(first, RowTiles * 8)},
          busy_warps};
}

template <class Group, int RowTiles, int Capacity = 1>
void launch_warps(Jobs jobs, const Launch& launch) {
  auto [all, grid, busy_warps] = share_out_warps<RowTiles, Capacity>(jobs, launch);
  const std::size_t with_rings = grid.shared_bytes + busy_warps * RingLoader::ring_bytes(Group::kWidest);
  const bool has_rings = busy_warps <= kMinWarps && with_rings <= kMaxSharedBytes;
  // Asking for over half of the shared memory spreads the blocks one to an SM.
  grid.shared_bytes = std::max(has_rings ? with_rings : grid.shared_bytes, kMaxSharedBytes / 2 + 1024);
  if (has_rings)
    return launch_kernel<warp_product<RingLoader, Group, RowTiles, Capacity>>(grid, launch.stream, all);
  launch_kernel<warp_product<RegisterLoader<false>, Group, RowTiles, Capacity>>(grid, launch.stream, all);
}

}  // namespace samebits::exl3
