// What the host tells the tile kernel, and the walks over tiles and stages that all its warps take in step.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
#include "core/launch.cuh"
#include "core/pacer.cuh"
#include "ops/gemm/kernels/tile_schedule.hpp"
#include "ptx/stage_ring.cuh"
#include "ptx/tma.cuh"

namespace samebits::gemm {

inline constexpr int kMaxStages = 24;
// Scales are fetched for this many K blocks at once: one 32-byte sector of each row.
inline constexpr int kScaleChunk = 8;
// A chunk in shared memory has the weight scales by block and run of columns, then a line for each row.
inline constexpr int kScaleLineBytes = kScaleChunk * sizeof(float);
inline constexpr int kMaxScaleRuns = 12;

// What a tile is added to comes to L2 in its last steps, this many rows in each, through out_map.
inline constexpr int kEarlierRows = 16;

struct OperandMaps {
  CUtensorMap whole_tile;
  CUtensorMap
      last_tile;  // Rows out of bounds cost the copy engine more than real ones, so this box has none.
};

struct Operand {
  int rows;
  int tile_rows;
  int stage_offset;
  bool one_box;  // whole_tile fetches all the k-blocks of a stage at once.
  int sharers;   // Blocks of the cluster that need the same tile of it: 1, 2 or 4.
  ptx::Eviction eviction = ptx::Eviction::normal;
};

// How a block takes a tile through shared memory, whichever tiles it is given.
struct Pipeline {
  CUtensorMap out_map;
  Matrix a_scale;
  int k_blocks;
  int steps;  // Stages that one tile takes.
  int tile_rows;
  int cluster = 1;

  // Shared memory holds the stages, each warp's staged output, the scales and the barriers, in that order.
  int stages;
  int stage_bytes;
  int staging_offset;
  bool staged;
  int scale_offset;
  int scale_chunks;
  int chunk_bytes;
  int barrier_offset;

  bool constant_weights;
};

// Fills in `p` for tiles of p.tile_rows rows, with up to `stages` stages in `budget` bytes of shared memory.
// Returns the bytes taken.
int plan_pipeline(Pipeline& p, const Problem& problem, const TileShape& shape, int stages, int budget);

int shared_budget(bool half_ring);

struct TileParams : Pipeline {
  OperandMaps a_maps;
  OperandMaps b_maps;
  Operand a;
  Operand b;
  Output out;
  Matrix b_scale;

  // A unit is the tiles of one cluster.
  int row_units;
  int column_units;
  int clusters;
  Divisor band;  // Row units that are walked together, so that a wave's operands stay in L2.
  Divisor last_band;

  int prefetch_steps;            // Of weights, into L2, beyond those that fit in the stages.
  int steps_before_next_kernel;  // Until it may start; negative to let it start at once.
  bool prefetches_earlier = false;
  Pace pace;  // Of the weights that first fill the ring.
};

struct TileLaunch {
  TileParams params;
  unsigned blocks;
  std::size_t shared_bytes;
};

TileLaunch plan_tiles(const Problem& problem, const TileSchedule& schedule, const Launch& launch);

using ptx::Stage;
using ptx::StageBarriers;

struct TileCorner {
  int row;
  int column;
};

// This block's place in its cluster, whose ranks count down the rows first.
struct ClusterPlace {
  int row;
  int column;

  __device__ __forceinline__ explicit ClusterPlace(const TileParams& p)
      : row(static_cast<int>(blockIdx.x) & (p.b.sharers - 1)),
        column((static_cast<int>(blockIdx.x) & (p.cluster - 1)) >> (p.b.sharers / 2)) {}
};

// Calls visit(corner) for this block's tiles. Some tiles of a cluster may lie wholly outside the output.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const TileParams& p, const Visit& visit) {
  const ClusterPlace place(p);
  int band_start = 0;
#pragma unroll 1
  for (int unit = static_cast<int>(blockIdx.x) >> (p.cluster / 2);; unit += p.clusters) {
    for (; unit >= p.band.value * p.column_units; unit -= p.band.value * p.column_units)
      band_start += p.band.value;
    const Divisor height = band_start + p.band.value <= p.row_units ? p.band : p.last_band;
    const int column = height.divide(unit);
    if (band_start >= p.row_units || column >= p.column_units) return;
    const int row = band_start + unit - column * height.value;
    visit(TileCorner{(row * p.b.sharers + place.row) * p.a.tile_rows,
                     (column * p.a.sharers + place.column) * p.b.tile_rows});
  }
}

}  // namespace samebits::gemm
