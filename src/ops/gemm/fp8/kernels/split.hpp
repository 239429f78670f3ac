// The schedule of the FP8 GEMM for few rows; split.sm90.cu has the kernel.
#pragma once

#include "ops/gemm/problem.hpp"

namespace samebits::fp8 {

inline constexpr int kSplitColumns = 64;
inline constexpr int kSplitTokens = 16;
inline constexpr int kWeightKBlockBytes = kSplitColumns * gemm::kKBlockBytes;
// K blocks are multiplied, sent and added in groups of four, as one float4 for each output.
inline constexpr int kSplitGroup = 4;

// Shared memory holds the block's weights, its activations, the partial sums that it owns, the scales of all
// K blocks, two barriers and a flag, in that order.
struct SplitLayout {
  int blocks;       // Of K, in all.
  int own_blocks;   // Of K, that one thread block multiplies; whole groups.
  int log2_rows;    // Weight rows whose chains one thread block runs.
  int tokens;       // Rows of a in one tile.
  int scale_pitch;  // Floats for one token; 4 mod 8, so that 16-byte reads of eight tokens miss each other's
                    // banks.
  int activation_offset;
  int partial_offset;
  int scale_offset;
  int barrier_offset;
  int bytes;
};

// For a cluster of 2, 4 or 8 thread blocks.
SplitLayout split_layout(const gemm::Problem& problem, int splits);

// Whether the thread block's whole share of K fits in shared memory, and the tiles in a grid.
bool split_fits(const gemm::Problem& problem, int splits);

double split_estimate_us(const gemm::Problem& problem, int splits, int sms);

// Needs rows of a and b on 16-byte boundaries.
void launch_split(const gemm::Problem& problem, int splits, const Launch& launch);

}  // namespace samebits::fp8
