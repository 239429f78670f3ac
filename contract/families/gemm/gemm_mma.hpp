#pragma once

#include "ops/gemm/problem.hpp"

namespace samebits::contract {

// The plainest tensor-core GEMM, on mma.sync. For 16-bit operands it has the bits of wgmma, and for FP8 it
// does not. Only a build with CUDA defines it.
void launch_mma_gemm(const gemm::Problem& problem, Stream stream);

}  // namespace samebits::contract
