#include "ops/gemm/kernels/tile_schedule.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace samebits::gemm {
namespace {

// A cluster lies within one GPC, and an H100's GPCs are uneven: 132 SMs hold 66 pairs, but only 30 fours.
int resident_clusters(int size, int sms) { return std::max(1, size == 4 ? sms * 10 / 44 : sms / size); }

// Two limits that are near each other slow a kernel by more than either alone.
double soft_max(double a, double b) { return std::sqrt(std::hypot(a * a, b * b)); }

}  // namespace

std::string name_of(const TileSchedule& schedule) {
  const auto& [shape, cluster, half_ring] = schedule;
  return fmt::format("tile_{}x{}x{}{}{}", shape.max_rows, shape.columns, shape.k_blocks,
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
  tiling.staged = shape.can_stage(out) && !schedule.half_ring;
  tiling.tile_rows = round_up(height, tiling.staged ? 16 : 8);
  tiling.row_units = ceil_div(rows, tiling.tile_rows * tiling.cluster.rows);
  const int units = tiling.row_units * tiling.column_units;
  tiling.waves = ceil_div(units, resident);
  tiling.clusters = ceil_div(units, tiling.waves);
  return tiling;
}

// The constants are fitted to the H100's sweep; docs/dispatch.md says how well they choose.
double estimate_us(const Problem& problem, const TileSchedule& schedule, int sms) {
  constexpr double kCyclesPerUs = 1700;
  constexpr double kDramBytesPerUs = 3.1e6;
  const TileShape& shape = schedule.shape;
  const Tiling tiling = tiling_of(problem, schedule, sms);
  const double rows = tiling.tile_rows;
  const double columns = shape.columns;
  // Cycles for one k-block. A narrow wgmma is bound by reading its 64 rows, and FP8 adds scales to every
  // stage.
  double tensor = shape.max_rows / 16.0 * std::max({columns / 2, 16 + columns / 4, 24.0});
  if (problem.a.dtype == DType::e4m3)
    tensor = 1.1 * tensor + 74.0 / shape.k_blocks + 8.4 * columns / std::gcd(shape.columns, 128);
  const double into_sm = 1.8 * (rows + columns);
  // A row that starts off a 128-byte line takes two requests.
  const double out_of_l2 = 0.016 * tiling.clusters *
                           (rows * tiling.cluster.rows + columns * tiling.cluster.columns) *
                           (problem.a.rows_aligned(128) ? 1 : 2);
  const double tile =
      round_up(problem.k_blocks(), shape.k_blocks) * soft_max(soft_max(tensor, into_sm), out_of_l2) +
      0.14 * rows * columns;
  const double dram_us = static_cast<double>(problem.b.rows * problem.depth_bytes()) / kDramBytesPerUs;
  return soft_max(tiling.waves * tile / kCyclesPerUs, dram_us) + (tiling.cluster.size() > 1 ? 1.43 : 1.3);
}

}  // namespace samebits::gemm
