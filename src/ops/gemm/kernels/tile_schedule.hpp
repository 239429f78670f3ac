// The choices of the tile kernel. None of them changes a bit: each output is one ordered walk along K.
#pragma once

#include <cstdint>
#include <numeric>
#include <string>

#include "ops/gemm/problem.hpp"

namespace samebits::gemm {

// What is fixed when a kernel is compiled.
struct TileShape {
  int max_rows;  // Of a: 64, 128 or 256. A launch may use fewer.
  int columns;   // Rows of b.
  int k_blocks;  // Along K, in one stage of the ring.

  [[nodiscard]] constexpr int warpgroups() const { return max_rows == 64 ? 1 : 2; }
  // Columns in one box of staged output; zero for a tile that is always stored straight from registers.
  [[nodiscard]] constexpr int store_columns() const {
    return warpgroups() > 1 && columns % 16 == 0 ? std::gcd(columns, 64) : 0;
  }
  [[nodiscard]] bool can_stage(const Matrix& out) const {
    return store_columns() > 0 && out.dtype != DType::f32 && out.rows_aligned(16) && out.columns % 8 == 0;
  }
  // Each warp stages 16 rows of this many columns at a time: all of them where that costs the ring no stage.
  [[nodiscard]] constexpr int staged_columns() const {
    return columns == 144 || columns == 192 ? columns : 64;
  }
};

// Neighbouring tiles may form a cluster, which fetches each operand once for all that share it.
struct TileCluster {
  int rows = 1;
  int columns = 1;

  [[nodiscard]] constexpr int size() const { return rows * columns; }
};

struct TileSchedule {
  TileShape shape;
  TileCluster cluster;
  // Take half of the SM's shared memory, so that the next kernel can fill its own ring beside this one.
  bool half_ring = false;
};

// "tile_128x192x1", "tile_64x72x2_c2x2" or "tile_64x64x1_half".
std::string name_of(const TileSchedule& schedule);

// How a schedule covers an output. A unit is the tiles of one cluster.
struct Tiling {
  TileCluster cluster;
  int tile_rows;
  int row_units;
  int column_units;
  int waves;
  int clusters;
  bool staged;  // The output goes through shared memory and the copy engine.
};

Tiling tiling_of(const Problem& problem, const TileSchedule& schedule, int sms);

// A rough time, good only for comparing schedules on a shape that no sweep has measured.
double estimate_us(const Problem& problem, const TileSchedule& schedule, int sms);

using TileLauncher = void (*)(const Problem&, const TileSchedule&, const Launch&);

// Needs rows of a and b on 16-byte boundaries. Defined in tile_kernel.cuh, and instantiated by each op.
template <class Input, int MaxRows, int Columns, int KBlocks>
void launch_tiles(const Problem& problem, const TileSchedule& schedule, const Launch& launch);

}  // namespace samebits::gemm
