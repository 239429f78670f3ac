// The copy engine and cp.async need rows that start on 16-byte boundaries. Other operands, such as packed FP8
// with K = 3884, are first copied to the workspace, still in their own format.
#pragma once

#include <cstddef>

#include "ops/gemm/problem.hpp"

namespace samebits::gemm {

std::size_t realignment_bytes(const Problem& problem);

// Queues the copies that are needed, and returns the problem that reads them.
Problem realign(Problem problem, const Launch& launch);

}  // namespace samebits::gemm
