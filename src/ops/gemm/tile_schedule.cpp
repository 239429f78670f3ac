#include "ops/gemm/tile_schedule.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace samebits::gemm {
namespace {

// A cluster lies within one GPC, and an H100's GPCs are uneven: 132 SMs hold 66 pairs, but only 30 fours.
int resident_clusters(int size, int sms) { return std::max(1, size == 4 ? sms * 10 / 44 : sms / size); }

}  // namespace

std::string name_of(const TileSchedule& schedule) {
  const auto& [shape, cluster, half_ring] = schedule;
  return fmt::format("tile_{}x{}x{}{}{}", shape.max_rows, shape.columns, shape.slabs,
                     cluster.size() > 1 ? fmt::format("_c{}x{}", cluster.rows, cluster.columns) : "",
                     half_ring ? "_half" : "");
}

Tiling tiling_of(const Problem& problem, const TileSchedule& schedule, int sms) {
  const TileShape& shape = schedule.shape;
  const Matrix& out = problem.out.matrix;
  const int rows = static_cast<int>(out.rows);
  Tiling tiling{.cluster = schedule.cluster.size() <= sms ? schedule.cluster : TileCluster{}};
  const int resident = resident_clusters(tiling.cluster.size(), sms);
  tiling.column_units = ceil_div(static_cast<int>(out.columns), shape.columns * tiling.cluster.columns);
  // Shorter tiles, for as long as they give work to an SM that would have none.
  const int row_units =
      std::max(ceil_div(rows, shape.max_rows * tiling.cluster.rows), resident / tiling.column_units);
  const int height = ceil_div(rows, row_units * tiling.cluster.rows);
  tiling.staged = shape.store_columns() > 0 && out.dtype != DType::f32 && out.rows_aligned(16) &&
                  out.columns % 8 == 0 && !schedule.half_ring;
  tiling.tile_rows = round_up(height, tiling.staged ? 16 : 8);
  tiling.row_units = ceil_div(rows, tiling.tile_rows * tiling.cluster.rows);
  const int units = tiling.row_units * tiling.column_units;
  tiling.waves = ceil_div(units, resident);
  tiling.clusters = ceil_div(units, tiling.waves);
  return tiling;
}

double estimate_us(const Problem& problem, const TileSchedule& schedule, int sms) {
  const TileShape& shape = schedule.shape;
  const Tiling tiling = tiling_of(problem, schedule, sms);
  const double tensor =
      shape.max_rows / 16.0 * std::max({shape.columns / 2.0, 16 + shape.columns / 4.0, 24.0});
  const double ingest = (tiling.tile_rows + shape.columns) * kSlabBytes / 60.0;
  const double slab = std::max(tensor, ingest) + 0.15 * std::min(tensor, ingest);
  const double tile =
      round_up(problem.slabs(), shape.slabs) * slab + tiling.tile_rows * shape.columns / 20.0 + 300;
  return 2.0 + tiling.waves * tile / 1750;
}

}  // namespace samebits::gemm
