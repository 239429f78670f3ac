// The tile kernel of gemm/kernels, on tiles that it finds in a list on the device. The multiplying, the
// scales and the stores are the dense kernel's own, so a row has its bits.
//
//   the thread that loads weights --> queue --+--> the thread that loads rows
//   runs first, so it chooses tiles           +--> the warp that loads FP8 scales
//                                             +--> the math warpgroups
//
// Shared memory: as in tile_kernel.cuh, and then [the queue].
// Barriers: as there, without clusters. A slot of the queue is `full` after the choosing thread's arrival,
// and `empty` after one from every thread that reads it. In a tile that gathers, two warps load the rows, and
// a stage is `full` only after all their lanes' copies.
#pragma once

#include "ops/gemm/grouped/kernels/params.cuh"
#include "ops/gemm/kernels/tile_kernel.cuh"
#include "ptx/bulk_prefetch.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::grouped {

// Fills the stages of a ring in turn.
class StageFiller {
 public:
  __device__ __forceinline__ StageFiller(const Params& p, std::byte* first, ptx::StageBarriers* barriers)
      : p_(p), first_(first), barriers_(barriers) {}

  // A box from each of `Maps` neighbouring maps.
  template <int Maps = 1>
  __device__ __forceinline__ void load(const CUtensorMap* maps, int step, int row, int rows, int group,
                                       ptx::Eviction eviction) {
    ptx::StageBarriers& barriers = barriers_[stage_.index];
    barriers.empty.wait(stage_.lap ^ 1);
#pragma unroll
    for (int i = 0; i < Maps; ++i) {
      ptx::load_box(first_ + stage_.index * p_.stage_bytes + i * rows * gemm::kKBlockBytes, maps[i],
                    {step * gemm::kKBlockBytes, row, group}, barriers.full, eviction);
    }
    barriers.full.arrive_expecting(Maps * rows * gemm::kKBlockBytes);
    stage_.advance(p_.stages);
  }

 private:
  const Params& p_;
  std::byte* first_;
  ptx::StageBarriers* barriers_;
  ptx::Stage stage_;
};

struct ChosenTile {
  GroupTile tile;
  bool shares_weights;  // With a neighbouring block of rows.
};

// Tiles are numbered block by block. Neighbouring blocks of one group take theirs column by column instead,
// so that DRAM is read once for them all. The list is read from L2: with no wait for prior kernels, L1 may be
// stale.
template <int Columns>
__device__ __forceinline__ ChosenTile tile_at(const Params& p, int index, int block_count) {
  constexpr int kWindow = 8;  // Blocks are joined within aligned windows of this many.
  const int own = p.column_tiles.divide(index);
  if (own >= block_count) return {};
  const auto load_block = [&](int block) {
    const int4 words = __ldcg(reinterpret_cast<const int4*>(p.list.blocks + min(block, block_count - 1)));
    return RowBlock{words.x, words.y, words.z};
  };
  RowBlock block = load_block(own);
  const int place = own % kWindow;
  unsigned others = ~0U;  // The blocks of the window that are not of this group.
#pragma unroll
  for (int i = 0; i < kWindow; ++i) {
    const int group = __ldcg(&p.list.blocks[min(own - place + i, block_count - 1)].group);
    if (group == block.group && own - place + i < block_count) others &= ~(1U << i);
  }
  const int first = own - place + 32 - __clz(others & ((1U << place) - 1));
  const int joined = own + __ffs(others >> place) - 1 - first;
  int column_tile = index - first * p.column_tiles.value;
  if (joined > 1) {
    block = load_block(first + column_tile % joined);
    column_tile /= joined;
  }
  const int projection = column_tile < p.projection_tiles ? 0 : 1;
  return {{block.first_row, block.rows, (column_tile - projection * p.projection_tiles) * Columns,
           block.group, projection},
          joined > 1};
}

template <int Columns, int Projections>
__device__ __forceinline__ void load_weights(const Params& p, StageFiller ring, TileQueue& queue) {
  // The next tile is claimed this many steps before it is needed, which hides the trip to L2.
  constexpr int kClaimLead = 3;
  if (!p.constant_weights) ptx::wait_for_prior_kernels();
  const int block_count = __ldcg(p.list.count);
  const int grid = static_cast<int>(gridDim.x);
  ptx::Stage slot;
// Each block's first tile is fixed, and `later` counts those after them.
#pragma unroll 1
  for (int later = static_cast<int>(blockIdx.x) - grid;;) {
    const ChosenTile chosen = tile_at<Columns>(p, grid + later, block_count);
    const GroupTile& tile = chosen.tile;
    queue.push(slot, tile);
    if (tile.rows == 0) break;
    // Weights that are read just once should not push the activations out of L2.
    const ptx::Eviction eviction = chosen.shares_weights ? ptx::Eviction::normal : ptx::Eviction::first;
    const CUtensorMap& map = p.weight_maps[tile.projection];
    const auto load_steps = [&](int first, int end) {
#pragma unroll 1
      for (int step = first; step < end; ++step) {
        ring.load<Projections>(&map, step, tile.column, Columns, tile.group, eviction);
        const int ahead = step + p.prefetch_steps;
        if (ahead > step && ahead < p.steps)
          ptx::prefetch_box(map, {ahead * gemm::kKBlockBytes, tile.column, tile.group}, eviction);
      }
    };
    const int claim_step = max(0, p.steps - kClaimLead);
    load_steps(0, claim_step);
    later += grid;
    if (p.claims_tiles) {
      ptx::wait_for_prior_kernels();
      later = atomicAdd(p.list.claimed, 1);
    }
    load_steps(claim_step, p.steps);
  }
  // Any sooner, and a later product would take DRAM from this one.
  ptx::allow_next_kernel();
}

// A box may reach past its block, into rows that are multiplied but never stored.
__device__ __forceinline__ void load_rows(const Params& p, StageFiller ring, TileQueue& queue) {
  ptx::wait_for_prior_kernels();
  queue.for_each<false>([&](const GroupTile& tile, int rows) {
    const int box = p.box_rows.divide(rows - 1);
    const int box_rows = min((box + 1) * p.box_rows.value, p.tile_rows);
    const int row = tile.row;
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step)
      ring.load(&p.a_maps[box], step, row, box_rows, 0, ptx::Eviction::normal);
  });
}

// The same from scattered rows, which TMA cannot copy, 32 at a time. Each of kGatheringWarps warps takes four
// of every eight.
inline constexpr int kGatheringWarps = 2;

template <int MaxRows>
__device__ __forceinline__ void gather_rows(const Params& p, std::byte* first, ptx::StageBarriers* barriers,
                                            TileQueue& queue, int own_warp) {
  constexpr int kPieceBytes = sizeof(uint4);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int own_row = own_warp * 4 + lane / 8;
  const int own_byte = lane % 8 * kPieceBytes;
  first += own_row * gemm::kKBlockBytes + (own_byte ^ own_row * kPieceBytes);
  auto row_bytes = static_cast<unsigned>(p.a.row_bytes);
  ptx::Stage stage;
  ptx::wait_for_prior_kernels();
  queue.for_each<true>([&](const GroupTile& tile, int rows) {
    unsigned sources[MaxRows / 8];
#pragma unroll
    for (int i = 0; i < MaxRows / 8; ++i) sources[i] = p.sources[tile.row + min(8 * i + own_row, rows - 1)];
#pragma unroll 1
    for (int byte = own_byte; byte < p.steps * gemm::kKBlockBytes;
         byte += gemm::kKBlockBytes, stage.advance(p.stages)) {
      const std::byte* column = ptx::computed_once_global(p.a.data + byte);
      std::byte* target = first + stage.index * p.stage_bytes;
      barriers[stage.index].empty.wait(stage.lap ^ 1);
      row_bytes = ptx::computed_once(row_bytes);  // Or the products would take twice the registers.
#pragma unroll
      for (int i = 0; i < MaxRows / 8; ++i) {
        if (i % 4 == 0 && 8 * i >= rows) break;
        ptx::copy_16_async(target + 8 * i * gemm::kKBlockBytes,
                           column + std::uint64_t{sources[i]} * row_bytes, kPieceBytes);
      }
      barriers[stage.index].full.arrive_after_copies();
    }
  });
  ptx::wait_for_all_copies();
}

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

// The math warps call compute(shared memory, barriers, queue, warp).
template <class Tile, class Compute>
__device__ __forceinline__ void run_block(const Params& p, const Compute& compute) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  std::byte* shared = ptx::computed_once(shared_memory);
  auto* barriers = reinterpret_cast<ptx::StageBarriers*>(shared + p.barrier_offset);
  auto& queue = *reinterpret_cast<TileQueue*>(shared + p.queue_offset);
  const int warp = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x / 32), 0);

  if (ptx::elect_one()) {
    constexpr int kRowLoaders = Tile::kGathers ? 32 * kGatheringWarps : 1;
    constexpr int kQueueReaders = 32 * (Tile::kMathWarps + (Tile::kScaled ? 1 : 0)) + kRowLoaders;
    if (warp == 0) ptx::prefetch_tensor_map(p.weight_maps[0]);
    if (warp == 1) ptx::prefetch_tensor_map(p.a_maps[0]);
    gemm::init_ring_barriers<Tile, 1 + kRowLoaders>(p, barriers, warp);
#pragma unroll 1
    for (int slot = warp; slot < TileQueue::kSlots; slot += Tile::kThreads / 32)
      queue.init(slot, kQueueReaders);
    ptx::publish_barriers();
  }
  __syncthreads();

  if (warp < Tile::kMathWarps) {
    if constexpr (Tile::kMovesRegisters) ptx::grow_registers<Tile::kMathRegisters>();
    compute(shared, barriers, queue, warp);
  } else {
    if constexpr (Tile::kMovesRegisters) ptx::shrink_registers<Tile::kLoadingRegisters>();
    if (warp == Tile::kMathWarps) {
      if (ptx::elect_one()) load_weights<Tile::kColumns, Tile::kProjections>(p, {p, shared, barriers}, queue);
    } else if (warp == Tile::kMathWarps + 1 || (Tile::kGathers && warp == Tile::kMathWarps + 3)) {
      std::byte* rows = shared + Tile::kProjections * Tile::kColumns * gemm::kKBlockBytes;
      if constexpr (Tile::kGathers) {
        gather_rows<kMiddleTile.max_rows>(p, rows, barriers, queue, (warp - Tile::kMathWarps) / 2);
      } else if (ptx::elect_one()) {
        load_rows(p, {p, rows, barriers}, queue);
      }
    } else if constexpr (Tile::kScaled) {
      if (warp == Tile::kMathWarps + 2) {
        gemm::load_scales<Tile>(p, shared + p.scale_offset, barriers + p.stages, [&](const auto& load) {
          queue.for_each<true>([&](const GroupTile& tile, int rows) {
            const Projection& projection = p.projections[tile.projection];
            load({tile.row, rows, tile.column, static_cast<int>(projection.out.columns) - 1,
                  projection.scale[tile.group],
                  Tile::kProjections > 1
                      ? p.projections[1].scale[tile.group].template row<const float>(tile.column / kFp8Block)
                      : nullptr,
                  p.sources});
          });
        });
      }
    }
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    grouped_gemm(const __grid_constant__ Params p) {
  run_block<Tile>(p, [&](std::byte* shared, ptx::StageBarriers* barriers, TileQueue& queue, int warp) {
    compute_tiles<Tile>(p, shared, barriers, queue, warp);
  });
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
