#include "ops/exl3/warp_product.cuh"

namespace samebits::exl3 {

bool warp_product_fits(const Problem& problem, int rows) {
  return staged_bytes(problem, rows) <= static_cast<std::int64_t>(kMaxSharedBytes);
}

void launch_warp_product(const Problem& problem, const Buffers& buffers, const Launch& launch, int rows) {
  with_width_group(problem.weights, [&]<class Group>(Group) {
    if (rows == 8) return launch_warps<LoadAhead<2>, Group, 1>(problem, buffers, launch);
    launch_warps<LoadAhead<2>, Group, 2>(problem, buffers, launch);
  });
}

}  // namespace samebits::exl3
