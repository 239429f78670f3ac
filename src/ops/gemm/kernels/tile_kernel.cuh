// The warp-specialised GEMM for FP8 and 16-bit operands. Persistent blocks walk over output tiles, and take
// each through all of K. Neighbouring tiles may form a cluster, which fetches a shared operand once.
//
//   a thread: weights by TMA --+--> stages --+--> 1 or 2 warpgroups: wgmma on bands of 64 rows,
//   a thread: rows by TMA -----+             |    then the bias and the store
//   a warp: FP8 scales -----------> chunks --+
//
// Shared memory: [stages, each weights and then rows] [each math warp's staged output] [chunks] [barriers].
// Barriers: a stage is `full` after both threads' arrivals and their bytes, and `empty` after one from each
// math warp of the cluster. A chunk is `full` once 32 lanes' copies have landed, and `empty` after every math
// thread. With kTakesTurns, numbered barriers 1 and 2 hand the tensor cores from one warpgroup to the other.
#pragma once

#include <type_traits>

#include "ops/gemm/kernels/tile_loaders.cuh"
#include "ops/gemm/kernels/tile_math.cuh"
#include "ops/gemm/kernels/tile_store.cuh"

namespace samebits::gemm {

template <class InputType, int MaxRows, int Columns, int KBlocks>
struct Tile {
  using Input = InputType;
  static constexpr TileShape kShape{MaxRows, Columns, KBlocks};
  static constexpr int kWarpgroups = kShape.warpgroups();
  static constexpr int kRepeats =
      MaxRows / ptx::kWgmmaRows / kWarpgroups;  // Bands of rows for each warpgroup.
  // From the first row of one warpgroup to the next one's, and from one of its bands to the next.
  static constexpr int kWarpgroupStride = kRepeats * ptx::kWgmmaRows;
  static constexpr int kBandStride = ptx::kWgmmaRows;
  static constexpr int kColumns = Columns;
  // With two, each repeat has weights of its own, which lie one after the other in a stage.
  static constexpr int kProjections = 1;
  static constexpr bool kGathers = false;  // Its rows are scattered, and come by cp.async.
  static constexpr int kNumKBlocks = KBlocks;
  static constexpr int kStoreColumns = kShape.store_columns();
  static constexpr int kStagedColumns = kShape.staged_columns();

  static constexpr bool kScaled = std::is_same_v<Input, E4m3>;
  // A run of this many columns never crosses from one weight scale block to the next.
  static constexpr int kScaleRun = std::gcd(Columns, static_cast<int>(kFp8Block));
  static constexpr int kRunPitch = Columns == kScaleRun ? 1 : round_up(Columns / kScaleRun, 4);
  // Whether there are registers for a second stage of FP8 blocks, beside the sums and the scales.
  static constexpr bool kOverlaps = kScaled && kRepeats == 1 && (Columns <= 96 || Columns == 128);
  static constexpr bool kTakesTurns = kScaled && kRepeats == 1 && !kOverlaps;

  static constexpr int kMathWarps = 4 * kWarpgroups;
  static constexpr int kSumRegisters = Columns / 2 *
                                       (kRepeats + (kOverlaps ? 2 * KBlocks
                                                    : kScaled ? KBlocks
                                                              : 0));
  // Registers move between whole warpgroups, so the loading warps are then padded to one.
  static constexpr bool kMovesRegisters = kWarpgroups == 2 && kSumRegisters > 112;
  static constexpr int kMathRegisters = 232;
  static constexpr int kLoadingRegisters = 40;
  static constexpr int kThreads = 32 * (kMathWarps + (kMovesRegisters ? 4 : kScaled ? 3 : 2));
  // Small tiles leave registers for a block of the next kernel.
  static constexpr int kBlocksPerSm = kWarpgroups == 1 && kSumRegisters <= 96 ? 2 : 1;

  static_assert(MaxRows == 64 || MaxRows == 128 || MaxRows == 256,
                "each warpgroup takes whole bands of 64 rows");
  static_assert(Columns % 8 == 0 && Columns <= 256, "a band is as wide as one wgmma");
  static_assert(!kScaled || kScaleChunk % KBlocks == 0, "a stage's scales must lie in one chunk");
  static_assert(!kScaled || Columns / kScaleRun <= kMaxScaleRuns,
                "a chunk must hold every run's weight scale");
  static_assert(!kTakesTurns || kWarpgroups == 2, "taking turns needs two warpgroups");
  static_assert(kSumRegisters < kMathRegisters, "the sums must fit in a math thread's registers");
  static_assert((2 * kMathRegisters + kLoadingRegisters) * ptx::kWarpgroupThreads <= 64 * 1024,
                "the math warps can only take the registers that the loading warps give up");
};

// Run by one thread of each warp. A warp initialises barriers one at a time, so all of them share the work.
template <class Tile, int Loaders = 2>
__device__ __forceinline__ void init_ring_barriers(const Pipeline& p, StageBarriers* barriers, int warp) {
#pragma unroll 1
  for (int index = warp; index < p.stages + p.scale_chunks; index += Tile::kThreads / 32) {
    barriers[index].full.init(index < p.stages ? Loaders : 32);
    barriers[index].empty.init(Tile::kMathWarps * (index < p.stages ? p.cluster : 32));
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    tile_gemm(const __grid_constant__ TileParams p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  std::byte* shared = ptx::computed_once(shared_memory);
  auto* barriers = reinterpret_cast<StageBarriers*>(shared + p.barrier_offset);
  // The shuffle tells the compiler that this is the same in all lanes.
  const int warp = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x / 32), 0);

  if (ptx::elect_one()) {
    if (warp == 0) ptx::prefetch_tensor_map(p.b_maps.whole_tile);
    if (warp == 1)
      ptx::prefetch_tensor_map(p.a.rows < p.a.tile_rows ? p.a_maps.last_tile : p.a_maps.whole_tile);
    init_ring_barriers<Tile>(p, barriers, warp);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (p.cluster > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }

  if (warp >= Tile::kMathWarps) {
    if constexpr (Tile::kMovesRegisters) ptx::shrink_registers<Tile::kLoadingRegisters>();
    if (warp == Tile::kMathWarps) {
      if (ptx::elect_one()) load_operand<Tile::kNumKBlocks, true>(p, shared, barriers);
    } else if (warp == Tile::kMathWarps + 1) {
      if (ptx::elect_one()) load_operand<Tile::kNumKBlocks, false>(p, shared, barriers);
    } else if constexpr (Tile::kScaled) {
      if (warp == Tile::kMathWarps + 2) {
        load_scales<Tile>(p, shared + p.scale_offset, barriers + p.stages, [&](const auto& load) {
          for_each_tile(p, [&](TileCorner tile) {
            load({tile.row, min(p.tile_rows, p.a.rows - tile.row), tile.column, p.b.rows - 1, p.b_scale});
          });
        });
      }
    }
  } else {
    if constexpr (Tile::kMovesRegisters) ptx::grow_registers<Tile::kMathRegisters>();
    Multiplier<Tile> multiplier(p, shared, barriers, warp);
    std::byte* staging = shared + p.staging_offset + warp * 16 * Tile::kStagedColumns * 2;
    ptx::wait_for_prior_kernels();
    for_each_tile(p, [&](TileCorner tile) {
      typename Multiplier<Tile>::Sums sums;
      multiplier.multiply(sums);
      const int row = warp / 4 * Tile::kWarpgroupStride + warp % 4 * 16;
      store_strips<Tile>(p, p.out, p.staged,
                         {tile.row + row, tile.column, min(p.tile_rows, p.a.rows - tile.row) - row}, sums,
                         staging);
    });
    if (Tile::kStoreColumns > 0) ptx::wait_for_store_reads();
  }
}

template <class Input, int MaxRows, int Columns, int KBlocks>
void launch_tiles(const Problem& problem, const TileSchedule& schedule, const Launch& launch) {
  using Chosen = Tile<Input, MaxRows, Columns, KBlocks>;
  const auto [params, blocks, shared_bytes] = plan_tiles(problem, schedule, launch);
  launch_kernel<tile_gemm<Chosen>>(
      {blocks, Chosen::kThreads, shared_bytes, static_cast<unsigned>(params.cluster)}, launch.stream, params);
}

}  // namespace samebits::gemm

#define SAMEBITS_INSTANTIATE_TILE(...)                                                           \
  template void gemm::launch_tiles<__VA_ARGS__>(const gemm::Problem&, const gemm::TileSchedule&, \
                                                const Launch&)
