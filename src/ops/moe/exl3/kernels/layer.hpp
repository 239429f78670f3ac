// One part of an Exl3Moe call as the kernels see it, with the buffers that its phases pass on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/exl3/problem.hpp"
#include "ops/exl3_moe/table.hpp"
#include "ops/moe/packing.hpp"

namespace samebits::exl3_moe {

inline constexpr int kShortRows = 32;
inline constexpr int kTallRows = 128;
inline constexpr int kTaskColumns = 256;
inline constexpr int kSlabRowBytes = exl3::kSlabSize * 2;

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
  bool split;    // Each segment of K is a task, and has sums of its own.
  int segments;  // At most.
  Divisor column_groups;

  // Transformed f16 rows, [slab][packed row], with up's slabs after gate's. A row's 16-byte pieces are
  // swizzled by its rank, so that a plain copy of a block gives the tile that wgmma reads.
  std::byte* input;
  std::int64_t slab_bytes;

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
  bool x_in_octets;
  unsigned* finished_blocks;  // By phase.
};

enum class Split : std::uint8_t { none, fc1, both };

struct Tiling {
  int rows;
  Split split = Split::none;
};

// The same for every tiling.
std::size_t workspace_bytes(const Exl3Moe& op);

Layer layer_of(const Exl3ExpertViews& experts, const moe::Call& part, Tiling tiling,
               WorkspaceCursor& workspace);

}  // namespace samebits::exl3_moe
