#pragma once

#include <cstdint>

#include "ops/gemm/exl3/kernels/launches.hpp"

namespace samebits::contract {

// Which slab's words a warp decodes as slab i.
enum class SlabOrder : std::uint8_t {
  right,
  skips_ahead,  // The load made during slab i reads slab i + 2, or else the last.
  stale_last,   // The last slab takes the words of the one before it.
};

inline constexpr int kPlainWarpRows = 8;

// The warp product with a loop that loads a slab and then uses it. Only a build with CUDA defines it.
void launch_plain_warps(SlabOrder order, exl3::Jobs jobs, const Launch& launch);

}  // namespace samebits::contract
