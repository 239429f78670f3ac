// A dense GEMM on the portable kernel: a product with one group, which needs no list of blocks.
#pragma once

#include "ops/gemm/problem.hpp"
#include "ops/grouped/product.hpp"

namespace samebits::grouped {

// Needs rows of a and b on 16-byte boundaries.
inline void launch_one_group(const gemm::Problem& problem, const Schedule& schedule, const Launch& launch) {
  const Matrix bias{.data = static_cast<std::byte*>(const_cast<void*>(problem.out.bias)),
                    .dtype = problem.out.bias_dtype};
  const Projection projection{{problem.b}, {problem.b_scale}, {bias}, problem.out.matrix};
  const int height = schedule.shape.max_rows;
  const BlockList list{.max_count = ceil_div(static_cast<int>(problem.a.rows), height), .max_rows = height};
  launch_mma_product({problem.a, problem.a_scale, {&projection, 1}, 1, list}, schedule, launch);
}

}  // namespace samebits::grouped
