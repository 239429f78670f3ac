// What the host tells the grouped kernel, and the queue by which its warps learn of their tiles.
#pragma once

#include "core/divisor.hpp"
#include "ops/gemm/kernels/grouped_product.hpp"
#include "ops/gemm/kernels/tile_params.cuh"

namespace samebits::grouped {

// A block of rows is fetched by the least of this many boxes that covers it.
inline constexpr int kBoxHeights = 4;

struct Params : gemm::Pipeline {
  CUtensorMap a_maps[kBoxHeights];
  CUtensorMap weight_maps[kMaxProjections];
  Projection projections[kMaxProjections];
  BlockList list;
  Matrix a;
  const int* sources;
  Divisor box_rows;      // Of the least box.
  int projection_tiles;  // Across one projection.
  Divisor column_tiles;  // Across all of them.
  int queue_offset;
  bool claims_tiles;
  int prefetch_steps;
};

struct GroupedLaunch {
  Params params;
  unsigned blocks;
  std::size_t shared_bytes;
};

GroupedLaunch plan_product(const Product& product, const Schedule& schedule, int sms);

struct GroupTile {
  int row;
  int rows;  // Zero ends the queue.
  int column;
  int group;
  int projection;
};

// In shared memory. One thread pushes, and every reader sees every tile.
class TileQueue {
 public:
  static constexpr int kSlots = 8;

  __device__ __forceinline__ void init(int slot, int readers) {
    barriers_[slot].full.init(1);
    barriers_[slot].empty.init(readers);
  }

  __device__ __forceinline__ void push(ptx::Stage& slot, const GroupTile& tile) {
    barriers_[slot.index].empty.wait(slot.lap ^ 1);
    tiles_[slot.index] = tile;
    barriers_[slot.index].full.arrive();
    slot.advance(kSlots);
  }

  // Calls visit(tile, rows). The tile stays in its slot meanwhile, so it takes no registers until it is
  // needed.
  template <bool WholeWarp, class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll 1
    for (ptx::Stage slot;; slot.advance(kSlots)) {
      barriers_[slot.index].full.wait(slot.lap);
      const GroupTile& tile = tiles_[slot.index];
      // The shuffle tells the compiler that all lanes branch alike.
      const int rows = WholeWarp ? __shfl_sync(0xFFFFFFFF, tile.rows, 0) : tile.rows;
      if (rows == 0) return;
      visit(tile, rows);
      barriers_[slot.index].empty.arrive();
    }
  }

 private:
  ptx::StageBarriers barriers_[kSlots];
  GroupTile tiles_[kSlots];
};

}  // namespace samebits::grouped
