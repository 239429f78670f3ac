#include "ops/exl3/warp_product.cuh"

namespace samebits::exl3 {

bool warp_product_fits(const Problem& problem, int rows) {
  return staged_bytes(problem, rows) <= static_cast<std::int64_t>(kMaxSharedBytes);
}

void launch_warp_product(Jobs jobs, const Launch& launch, int rows) {
  for_each_width_group(jobs, kMaxJobs, [&]<class Group>(Group, Jobs some) {
    if (rows == 8) return launch_warps<LoadAhead<2>, Group, 1>(some, launch);
    launch_warps<LoadAhead<2>, Group, 2>(some, launch);
  });
}

}  // namespace samebits::exl3
