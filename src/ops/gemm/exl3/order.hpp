// The constants of the EXL3 linear layer's order, shared by the twin and the kernels. See
// docs/orders/exl3.md.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "numerics/formats.hpp"

namespace samebits::exl3 {

inline constexpr int kTileSize = 16;
inline constexpr int kHadamardSize = 128;

// Four tiles along K make a k-block, which takes four tensor-core steps. Step q takes rows 2q, 2q + 1, 2q + 8
// and 2q + 9 of each tile. A thread's operands for a whole k-block are then 32 consecutive weights of one
// tile's bit stream: whole words, with every state at an offset known when compiling, and no repacking.
inline constexpr int kKBlockSize = 64;

// Where row k of a k-block stands when the k-block is sorted by step.
SAMEBITS_HD constexpr int place_in_k_block(int k) {
  return k % 8 / 2 * 16 + k / 8 % 2 * 8 + k / 16 * 2 + k % 2;
}

// K is cut into segments of this many k-blocks, the last one shorter: at most kMaxSegments of them.
inline constexpr int kMaxSegments = 4;
SAMEBITS_HD constexpr int segment_k_blocks(int k_blocks) { return ceil_div(k_blocks, kMaxSegments); }

// fl(1 / sqrt(128)) times two to `exponent`.
SAMEBITS_HD float hadamard_scale(int exponent) {
  return float_from_bits(static_cast<std::uint32_t>(0x3DB504F3 + exponent * (1 << 23)));
}

// 3inst and mcg differ only in these two numbers; mul1 has no addend.
inline constexpr std::uint32_t kThreeInstMultiplier = 89226354;
inline constexpr std::uint32_t kThreeInstAddend = 64248484;
inline constexpr std::uint32_t kMcgMultiplier = 0xCBAC1FED;
inline constexpr std::uint32_t kMul1Multiplier = 0x83DCD12D;

}  // namespace samebits::exl3
