// A grouped GEMM on the GPU: blocks of rows, listed on the device, each times the weights of its group.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "ops/gemm/kernels/tile_schedule.hpp"
#include "ops/gemm/problem.hpp"

namespace samebits::grouped {

using gemm::RowBlock;

// Every group's weights for one output. Those that the format or the caller leaves out have null data.
struct Projection {
  gemm::Stack weight;
  gemm::Stack scale;
  gemm::Stack bias;
  Matrix out;         // With a row for each row of a.
  bool adds = false;  // See gemm::Output. Only the portable kernel can.
};

struct BlockList {
  const RowBlock* blocks;  // The portable kernel takes null for `max_count` blocks that cover all rows.
  const int* count;
  int max_count;
  int max_rows;  // Of a block: a multiple of 8.
  int* claimed;  // The kernel before must set it to zero.
  // The list and the weights were complete when the kernel before started, so weights can load beside it.
  bool ready_early;
};

inline constexpr int kMaxProjections = 2;

// Rows of a and of the weights start on 16-byte boundaries. Two projections have one shape and write f32.
struct Product {
  Matrix a;
  Matrix a_scale;
  std::span<const Projection> projections;
  int groups;
  BlockList list;
  // For pairs: which row of a and a_scale each listed row is. Zeros must fill the last k-block of a.
  const int* sources = nullptr;
};

// Within a kernel set, none of these choices changes a bit.
struct Schedule {
  std::string_view name;
  gemm::TileShape shape;
  bool half_ring = false;  // As in gemm::TileSchedule.
  // A block takes the next free tile instead of a fixed share, which pays where tiles differ in cost.
  bool claims_tiles = false;
  int prefetch_steps = 0;  // How far ahead of their loads weights are brought into L2.
  Sets sets = Sets::hopper;
  bool deep_ring = false;  // Of the portable kernel: twice the stages.
  bool pairs = false;      // A tile has the same columns of two projections, each in half of its width.

  // The height of blocks, where no group has more than `rows` rows.
  [[nodiscard]] int block_rows(std::int64_t rows) const {
    return static_cast<int>(std::min<std::int64_t>(shape.max_rows, round_up(rows, pairs ? 32 : 8)));
  }
};

inline constexpr gemm::TileShape kShortTile{64, 64, 1};
inline constexpr gemm::TileShape kMiddleTile{128, 128, 1};
inline constexpr gemm::TileShape kTallTile{256, 128, 1};

// Those of the portable kernel, by rising size.
inline constexpr std::array<gemm::TileShape, 4> kMmaTiles{
    {{16, 16, 4}, {32, 32, 2}, {64, 64, 1}, {128, 128, 1}}};

inline constexpr std::array kSchedules{
    Schedule{.name = "tile_64x64x1_half", .shape = kShortTile, .half_ring = true},
    Schedule{.name = "tile_64x64x1_claim", .shape = kShortTile, .claims_tiles = true},
    Schedule{.name = "tile_128x128x1", .shape = kMiddleTile},
    Schedule{.name = "tile_128x128x1_claim", .shape = kMiddleTile, .claims_tiles = true},
    Schedule{.name = "tile_256x128x1_claim", .shape = kTallTile, .claims_tiles = true},
    Schedule{
        .name = "tile_256x128x1_claim_ahead", .shape = kTallTile, .claims_tiles = true, .prefetch_steps = 4},
    Schedule{.name = "mma_16x16x4", .shape = kMmaTiles[0], .sets = Sets::portable},
    Schedule{.name = "mma_16x16x4_deep", .shape = kMmaTiles[0], .sets = Sets::portable, .deep_ring = true},
    Schedule{.name = "mma_32x32x2", .shape = kMmaTiles[1], .sets = Sets::portable},
    Schedule{.name = "mma_32x32x2_deep", .shape = kMmaTiles[1], .sets = Sets::portable, .deep_ring = true},
    Schedule{.name = "mma_64x64x1", .shape = kMmaTiles[2], .sets = Sets::portable},
    Schedule{.name = "mma_64x64x1_deep", .shape = kMmaTiles[2], .sets = Sets::portable, .deep_ring = true},
    Schedule{.name = "mma_128x128x1", .shape = kMmaTiles[3], .sets = Sets::portable},
};

struct Extent {
  std::int64_t rows;  // Of all groups together.
  std::int64_t columns;
  std::int64_t groups = 1;
};

// The name of one, for a shape that no sweep has measured.
std::string_view schedule_for(const Extent& extent, Device gpu);

void launch_product(const Product& product, const Schedule& schedule, const Launch& launch);

// For the portable schedules.
void launch_mma_product(const Product& product, const Schedule& schedule, const Launch& launch);

// For Hopper's. Defined in grouped/kernels/kernel.cuh, and compiled for each format in a file of its own.
template <class Input>
void launch_format(const Product& product, const Schedule& schedule, const Launch& launch);

// A dense GEMM on the portable kernel: a product with one group, which needs no list of blocks. Needs rows of
// a and b on 16-byte boundaries.
inline void launch_one_group(const gemm::Problem& problem, const Schedule& schedule, const Launch& launch) {
  const Matrix bias{.data = static_cast<std::byte*>(const_cast<void*>(problem.out.bias)),
                    .dtype = problem.out.bias_dtype};
  const Projection projection{{problem.b}, {problem.b_scale}, {bias}, problem.out.matrix, problem.out.adds};
  const int height = schedule.shape.max_rows;
  const BlockList list{.max_count = ceil_div(static_cast<int>(problem.a.rows), height), .max_rows = height};
  launch_mma_product({problem.a, problem.a_scale, {&projection, 1}, 1, list}, schedule, launch);
}

// The GPU variants of an op that is built on the grouped product: one for each schedule.
template <class Op, void (*Run)(const Op&, const Schedule&, const Launch&)>
std::span<const Variant<Op>> variants_of(std::size_t (*workspace_bytes)(const Op&)) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): only device passes lack thread-safe statics.
  static const auto all = [&] {
    const auto launch = [](const Op& op, const Launch& how) {
      Run(op, *std::ranges::find(kSchedules, how.variant, &Schedule::name), how);
    };
    std::array<Variant<Op>, kSchedules.size()> list;
    for (std::size_t i = 0; i < list.size(); ++i)
      list[i] = {kSchedules[i].name, launch, nullptr, workspace_bytes, kSchedules[i].sets};
    return list;
  }();
  return all;
}

}  // namespace samebits::grouped
