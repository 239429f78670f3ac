// The tile kernel of gemm/kernels, on tiles that it finds in a list on the device. The multiplying, the
// scales and the stores are the dense kernel's own, so a row has its bits.
#pragma once

#include "ops/gemm/grouped/kernels/loaders.cuh"
#include "ops/gemm/kernels/tile_kernel.cuh"

namespace samebits::grouped {

// Bands of 64 rows go to the warpgroups in turn, so that both share a block that is shorter than the tile.
template <class Input, int MaxRows, int Columns>
struct Tile : gemm::Tile<Input, MaxRows, Columns, 1> {
  static constexpr int kWarpgroupStride = ptx::kWgmmaRows;
  static constexpr int kBandStride = gemm::Tile<Input, MaxRows, Columns, 1>::kWarpgroups * ptx::kWgmmaRows;
  static_assert(MaxRows <= 2 * kBandStride, "a warpgroup has at most two bands");
};

// The part of a tile that a warpgroup with rows in only one band has.
template <class Tile>
struct FirstBand : Tile {
  static constexpr int kRepeats = 1;
};

// `row` is the first of this warp, within the tile.
template <class Part, class Multiplier>
__device__ __forceinline__ void compute_tile(const Params& p, Multiplier& multiplier, const GroupTile& tile,
                                             int row, std::byte* staging) {
  typename Multiplier::Sums sums;
  multiplier.template multiply<Part::kRepeats>(sums);
  const Projection& projection = p.projections[tile.projection];
  const Matrix bias = projection.bias[tile.group];
  const gemm::Strip strip{tile.row + row, tile.column, tile.rows - row};
  // The rows after a block are another group's, so the warp in whose strip it ends stores from registers.
  const bool ends_here = strip.rows % Part::kBandStride > 0 && strip.rows % Part::kBandStride < 16;
  gemm::store_strips<Part>(p, {projection.out, bias.data, bias.dtype}, p.staged && !ends_here, strip, sums,
                           staging);
}

template <class Tile>
__device__ __forceinline__ void compute_tiles(const Params& p, std::byte* shared,
                                              ptx::StageBarriers* barriers, TileQueue& queue, int warp) {
  gemm::Multiplier<Tile> multiplier(p, shared, barriers, warp);
  std::byte* staging = shared + p.staging_offset + warp * 16 * Tile::kStagedColumns * 2;
  const int first_band = warp / 4 * Tile::kWarpgroupStride;
  const int row = first_band + warp % 4 * 16;
  ptx::wait_for_prior_kernels();
  queue.for_each<true>([&](const GroupTile& tile, int rows) {
    if (Tile::kWarpgroups > 1 && rows <= first_band) {
      multiplier.skip();
    } else if (Tile::kRepeats > 1 && rows <= first_band + Tile::kBandStride) {
      compute_tile<FirstBand<Tile>>(p, multiplier, tile, row, staging);
    } else {
      compute_tile<Tile>(p, multiplier, tile, row, staging);
    }
  });
  if (Tile::kStoreColumns > 0) ptx::wait_for_store_reads();
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    grouped_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  std::byte* shared = ptx::computed_once(shared_memory);
  auto* barriers = reinterpret_cast<ptx::StageBarriers*>(shared + p.barrier_offset);
  auto& queue = *reinterpret_cast<TileQueue*>(shared + p.queue_offset);
  const int warp = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x / 32), 0);

  if (ptx::elect_one()) {
    constexpr int kQueueReaders = 32 * (Tile::kMathWarps + (Tile::kScaled ? 1 : 0)) + 1;
    if (warp == 0) ptx::prefetch_tensor_map(p.weight_maps[0]);
    if (warp == 1) ptx::prefetch_tensor_map(p.a_maps[0]);
    gemm::init_ring_barriers<Tile>(p, barriers, warp);
#pragma unroll 1
    for (int slot = warp; slot < TileQueue::kSlots; slot += Tile::kThreads / 32)
      queue.init(slot, kQueueReaders);
    ptx::publish_barriers();
  }
  __syncthreads();

  if (warp < Tile::kMathWarps) {
    if constexpr (Tile::kMovesRegisters) ptx::grow_registers<Tile::kMathRegisters>();
    compute_tiles<Tile>(p, shared, barriers, queue, warp);
  } else {
    if constexpr (Tile::kMovesRegisters) ptx::shrink_registers<Tile::kLoadingRegisters>();
    if (warp == Tile::kMathWarps) {
      if (ptx::elect_one()) load_weights<Tile::kColumns>(p, {p, shared, barriers}, queue);
    } else if (warp == Tile::kMathWarps + 1) {
      if (ptx::elect_one()) load_rows(p, {p, shared + Tile::kColumns * gemm::kKBlockBytes, barriers}, queue);
    } else if constexpr (Tile::kScaled) {
      if (warp == Tile::kMathWarps + 2) {
        gemm::load_scales<Tile>(p, shared + p.scale_offset, barriers + p.stages, [&](const auto& load) {
          queue.for_each<true>([&](const GroupTile& tile, int rows) {
            const Projection& projection = p.projections[tile.projection];
            load({tile.row, rows, tile.column, static_cast<int>(projection.out.columns) - 1,
                  projection.scale[tile.group]});
          });
        });
      }
    }
  }
}

template <class Input>
void launch_format(const Product& product, const Schedule& schedule, const Launch& launch) {
  const GroupedLaunch plan = plan_product(product, schedule, usable_sms(launch));
  const auto launch_as = [&]<class Chosen>(Chosen) {
    launch_kernel<grouped_gemm<Chosen>>({plan.blocks, Chosen::kThreads, plan.shared_bytes}, launch.stream,
                                        plan.params);
  };
  if (schedule.shape.max_rows == kShortTile.max_rows) {
    launch_as(Tile<Input, kShortTile.max_rows, kShortTile.columns>{});
  } else if (schedule.shape.max_rows == kMiddleTile.max_rows) {
    launch_as(Tile<Input, kMiddleTile.max_rows, kMiddleTile.columns>{});
  } else {
    launch_as(Tile<Input, kTallTile.max_rows, kTallTile.columns>{});
  }
}

}  // namespace samebits::grouped
