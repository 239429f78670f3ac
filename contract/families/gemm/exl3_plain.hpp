#pragma once

#include <cstdint>

#include "ops/gemm/exl3/kernels/launches.hpp"

namespace samebits::contract {

// Which k-block's words a warp decodes as k-block i.
enum class KBlockOrder : std::uint8_t {
  right,
  skips_ahead,  // The load made during k-block i reads k-block i + 2, or else the last.
  stale_last,   // The last k-block takes the words of the one before it.
};

inline constexpr int kPlainWarpRows = 8;

// The warp product with a loop that loads a k-block and then uses it. Only a build with CUDA defines it.
void launch_plain_warps(KBlockOrder order, exl3::Jobs jobs, const Launch& launch);

}  // namespace samebits::contract
