#pragma once

#include "ops/gemm/problem.hpp"

namespace samebits::contract {

// The plainest tensor-core GEMM, on mma.sync. For 16-bit operands it has the bits of wgmma. FP8 is widened
// to f16, which gives the portable kernels' bits and not Hopper's. Only a build with CUDA defines it.
void launch_mma_gemm(const gemm::Problem& problem, Stream stream);

}  // namespace samebits::contract
