// The grouped kernel's two TMA threads. The one that loads weights runs first, so it also chooses the tiles.
#pragma once

#include "ops/gemm/grouped/kernels/params.cuh"
#include "ptx/bulk_prefetch.cuh"
#include "ptx/dependent_launch.cuh"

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
    ptx::load_box(first_ + stage_.index * p_.stage_bytes, map, {step * gemm::kKBlockBytes, row, group},
                  barriers.full, eviction);
    barriers.full.arrive_expecting(rows * gemm::kKBlockBytes);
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

template <int Columns>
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
        ring.load(map, step, tile.column, Columns, tile.group, eviction);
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
      ring.load(p.a_maps[box], step, row, box_rows, 0, ptx::Eviction::normal);
  });
}

}  // namespace samebits::grouped
