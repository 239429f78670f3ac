// The grouped kernel's two TMA threads. The one that loads weights runs first, so it also chooses the tiles.
#pragma once

#include "ops/grouped/params.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"

namespace samebits::grouped {

// Fills the stages of a ring in turn.
class StageFiller {
 public:
  __device__ __forceinline__ StageFiller(const Params& p, std::byte* first, ptx::StageBarriers* barriers)
      : p_(p), first_(first), barriers_(barriers) {}

  __device__ __forceinline__ void load(const CUtensorMap& map, int step, int row, int rows, int group,
                                       ptx::Eviction eviction) {
    ptx::StageBarriers& barriers = barriers_[stage_.index];
    barriers.empty.wait(stage_.lap ^ 1);
    ptx::load_box(first_ + stage_.index * p_.stage_bytes, map, {step * gemm::kSlabBytes, row, group},
                  barriers.full, eviction);
    barriers.full.arrive_expecting(rows * gemm::kSlabBytes);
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

// The list is read from L2: it may be newer than this SM's L1, if no wait for prior kernels came between.
template <int Columns>
__device__ __forceinline__ ChosenTile tile_at(const Params& p, int index, int block_count) {
  if (index >= block_count * p.column_tiles) return {};
  const int band = p.band_tiles.divide(index);
  const unsigned in_band = index - band * p.band_tiles.value;
  const unsigned height = min(kBandBlocks, block_count - band * kBandBlocks);
  const int column_tile = static_cast<int>(in_band / height);
  const int place = static_cast<int>(in_band % height);
  const RowBlock* block = p.list.blocks + band * kBandBlocks + place;
  const int group = __ldcg(&block->expert);
  const int before = place > 0 ? __ldcg(&block[-1].expert) : -1;
  const int after = place + 1 < static_cast<int>(height) ? __ldcg(&block[1].expert) : -1;
  const int projection = column_tile < p.projection_tiles ? 0 : 1;
  return {{__ldcg(&block->first_row), __ldcg(&block->rows),
           (column_tile - projection * p.projection_tiles) * Columns, group, projection},
          group == before || group == after};
}

template <int Columns>
__device__ __forceinline__ void load_weights(const Params& p, StageFiller ring, TileQueue& queue) {
  // The next tile is claimed this many steps before it is needed, which hides the trip to L2.
  constexpr int kClaimLead = 3;
  if (!p.constant_weights) ptx::wait_for_prior_kernels();
  const int block_count = __ldcg(p.list.count);
  const int grid = static_cast<int>(gridDim.x);
  ptx::Stage slot;
#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x) - grid;;) {
    const ChosenTile chosen = tile_at<Columns>(p, index + grid, block_count);
    const GroupTile& tile = chosen.tile;
    queue.push(slot, tile);
    if (tile.rows == 0) break;
    // Weights that are read just once should not push the activations out of L2.
    const ptx::Eviction eviction = chosen.shares_weights ? ptx::Eviction::normal : ptx::Eviction::first;
    const auto load_steps = [&](int first, int end) {
#pragma unroll 1
      for (int step = first; step < end; ++step) {
        ring.load(p.weight_maps[tile.projection], step, tile.column, Columns, tile.group, eviction);
        if (p.ahead > 0 && step + p.ahead < p.steps)
          ptx::prefetch_box(p.weight_maps[tile.projection],
                            {(step + p.ahead) * gemm::kSlabBytes, tile.column, tile.group});
      }
    };
    const int claim_step = max(0, p.steps - kClaimLead);
    load_steps(0, claim_step);
    index += grid;
    if (p.claims_tiles) {
      ptx::wait_for_prior_kernels();
      index = atomicAdd(p.list.claimed, 1);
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
      ring.load(p.a_maps[box], step, row, box_rows, 0, ptx::Eviction::normal);
  });
}

}  // namespace samebits::grouped
