// One part of an Exl3Moe call as the kernels see it, the buffers that its phases pass on, and the two ways to
// launch them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "ops/gemm/exl3/kernels/problem.hpp"
#include "ops/moe/exl3/op.hpp"
#include "ops/moe/kernels/packing.hpp"

namespace samebits::exl3_moe {

inline constexpr int kShortRows = 32;
inline constexpr int kTallRows = 128;
// All that shared memory holds. It spares an expert with a little over a multiple of 128 rows one more tile.
inline constexpr int kTallestRows = 144;
inline constexpr int kTaskColumns = 256;
inline constexpr int kKBlockRowBytes = exl3::kKBlockSize * 2;

// Beyond this, there are tasks enough without splitting K, whose sums take four times the room.
inline constexpr int kMaxSplitRoutes = 1024;

struct Experts {
  const std::byte* trellises;
  const TableEntry* table;
  const F16* hidden_scales;
  const F16* intermediate_scales;
  const float* bias;
  int hidden;  // With its padding.
  int intermediate;
  int max_half_bits;
  exl3::Codebook codebook;
};

// FC1, which is gate and up, or FC2.
struct Product {
  bool is_fc1;
  bool split;      // Each segment of K is a task, and has sums of its own.
  bool activates;  // A block takes the same columns of gate and up in turn, and writes the input of FC2.
  bool gathers;    // It also makes its own input, from x.
  int segments;    // At most.
  Divisor column_groups;

  // Transformed f16 rows, [k-block][packed row], with up's k-blocks after gate's. A row's 16-byte pieces are
  // swizzled by its rank, so that a plain copy of a block gives the tile that wgmma reads.
  std::byte* input;
  std::int64_t k_block_bytes;

  // Before the output transform: [segment][packed row][columns].
  float* sums;
  int columns;
  std::int64_t segment_size;
};

// The phases whose ends a persistent grid counts.
inline constexpr int kFc1Phase = 0;
inline constexpr int kActivationPhase = 1;
inline constexpr int kFc2Phase = 2;
inline constexpr int kCountedPhases = 3;

// A phase's rows, cut into runs of `blocks` blocks of 128 columns.
struct Runs {
  int blocks;
  Divisor per_row;
};

struct Layer {
  moe::Call call;
  moe::Packing packing;
  Experts experts;
  Product fc1;
  Product fc2;
  Divisor hidden_blocks;
  Runs input_runs;
  Runs activation_runs;
  int max_blocks;
  bool x_in_vecs;
  unsigned* finished_blocks;  // By phase.
};

enum class Split : std::uint8_t { none, fc1, both };

struct Tiling {
  int rows;
  Split split = Split::none;
};

moe::Call call_in_parts(const Exl3Moe& op, Tiling tiling);

// The same for every tiling, with or without captures.
std::size_t workspace_bytes(const Exl3Moe& op);

Layer layer_of(const Exl3ExpertViews& experts, const moe::Call& part, Tiling tiling,
               WorkspaceCursor& workspace);

// In tiles of `Rows` rows, which is the height of the layer's blocks.
template <int Rows>
void launch_product(const Layer& layer, const Product& product, const Launch& launch);

// The same on mma.sync, for the portable set. `Rows` is 16, 32 or 64.
template <int Rows>
void launch_mma_product(const Layer& layer, const Product& product, const Launch& launch);

using ProductLauncher = std::function<void(const Layer&, const Product&, const Launch&)>;

// The last phase alone. It may read the packing before the kernel before it has ended.
void launch_combine(const Layer& layer, Stream stream);

// A dependent launch for each phase.
void launch_chain(const Layer& layer, const ProductLauncher& launch_product, const Launch& launch);

// All phases in one cooperative grid, with blocks of kShortRows. With many routes, their packing comes before
// it.
void launch_grid(const Layer& layer, const Launch& launch);

// Calls launch_layer(layer) for each part of the call.
template <class LaunchLayer>
void for_each_layer(const Exl3Moe& op, Tiling tiling, const Launch& launch, const LaunchLayer& launch_layer) {
  call_in_parts(op, tiling).for_each_part([&](const moe::Call& part) {
    WorkspaceCursor workspace(launch.workspace.data());
    launch_layer(layer_of(op.experts, part, tiling, workspace));
  });
}

}  // namespace samebits::exl3_moe
