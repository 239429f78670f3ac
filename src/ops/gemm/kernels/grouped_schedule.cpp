// The schedule for a shape that no sweep has measured.
#include <algorithm>

#include "core/kernel_set.hpp"
#include "ops/gemm/kernels/grouped_product.hpp"

namespace samebits::grouped {
namespace {

// Groups differ in size, so a tile should be a third taller than the mean.
std::int64_t tall_group(const Extent& extent) { return extent.rows * 4 / 3 / extent.groups; }

std::string_view hopper_choice(const Extent& extent) {
  // So few rows are bound by the gaps between launches.
  constexpr std::int64_t kFewRows = 16;
  const std::int64_t height = tall_group(extent);
  return extent.rows <= kFewRows          ? "tile_64x64x1_half"
         : height <= kShortTile.max_rows  ? "tile_64x64x1_claim"
         : height <= kMiddleTile.max_rows ? "tile_128x128x1_claim"
                                          : "tile_256x128x1_claim";
}

// Tiles grow until they hold a group, or would leave an SM without one. A deep ring shuts other blocks out of
// its SM, which costs nothing where there are none.
std::string_view portable_choice(const Extent& extent, int sms) {
  const auto tiles = [&](const gemm::TileShape& shape) {
    const std::int64_t row_blocks =
        std::max(std::min(extent.rows, extent.groups), ceil_div(extent.rows, shape.max_rows));
    return row_blocks * ceil_div(extent.columns, shape.columns);
  };
  const std::int64_t height = std::min(tall_group(extent), extent.rows);
  std::size_t size = 0;
  while (size + 1 < kMmaTiles.size() && height > kMmaTiles[size].max_rows &&
         tiles(kMmaTiles[size + 1]) >= sms)
    ++size;
  std::string_view chosen;
  for (const Schedule& schedule : kSchedules) {
    if (schedule.sets != Sets::portable || schedule.shape.max_rows != kMmaTiles[size].max_rows) continue;
    if (!schedule.deep_ring || tiles(schedule.shape) <= sms) chosen = schedule.name;
  }
  return chosen;
}

}  // namespace

std::string_view schedule_for(const Extent& extent, Device gpu) {
  return is_portable(gpu) ? portable_choice(extent, gpu_info(gpu.index).sm_count) : hopper_choice(extent);
}

}  // namespace samebits::grouped
