// The launches that a variant of HyperMix is made of.
#pragma once

#include <cstdint>

#include "ops/hyper/op.hpp"

namespace samebits::hyper {

// Updates the streams and writes mix.normed. A block takes `Streams` of a row's streams: 1 or 4.
template <int Streams>
void launch_norm(const Mix& mix, const Launch& launch);

// For few rows: all that follows launch_norm(). With `Norms` it is the whole mix: many blocks then norm each
// stream, so none of them may store it, and that is left to the second launch.
inline constexpr int kWarpRows = 16;
template <bool Norms>
void launch_warp_products(const Mix& mix, const Launch& launch);

// A block's share of one stream's down projection.
template <int Warpgroups, int BoxColumns, int Boxes, int Stages>
struct DownTile {
  static constexpr int kWarpgroups = Warpgroups;
  static constexpr int kRows = 64 * Warpgroups;
  static constexpr int kBoxColumns = BoxColumns;
  static constexpr int kBoxes = Boxes;  // As many blocks form a cluster, and each loads one box for all.
  static constexpr int kColumns = Boxes * BoxColumns;
  static constexpr int kStages = Stages;

  static constexpr std::int64_t blocks(std::int64_t rows, std::int64_t rank) {
    return round_up(ceil_div(rows, kRows), kBoxes) * ceil_div(rank, kColumns) * kStreams;
  }
};
using NarrowTile = DownTile<1, 32, 1, 8>;
using MediumTile = DownTile<2, 80, 1, 6>;
using WideTile = DownTile<2, 160, 2, 3>;

// For many rows: writes mix.sums; then mix.low and mix.next_injection; then mix.out.
template <class Tile>
void launch_tile_down(const Mix& mix, const Launch& launch);
void launch_gates(const Gates& gates, const Launch& launch);
void launch_tile_up(const Mix& mix, const Launch& launch);

// For any GPU: the same two projections on mma.sync, by blocks that take `Rows` rows, 16 or 64.
template <int Rows>
struct MmaTile {
  static constexpr int kDownColumns = Rows == 16 ? 32 : 64;

  static constexpr std::int64_t down_blocks(std::int64_t rows, std::int64_t columns) {
    return ceil_div(rows, Rows) * ceil_div(columns, kDownColumns) * kStreams;
  }
};
// All that follows launch_norm().
template <int Rows>
void launch_mma_products(const Mix& mix, const Launch& launch);

}  // namespace samebits::hyper
