#include "ops/gemm/exl3/kernels/warp_product.cuh"

namespace samebits::exl3 {

void launch_shared_warp_product(Jobs jobs, const Launch& launch) {
  for_each_width_group(
      jobs, kMaxJobs, [&]<class Group>(Group, Jobs some) { launch_warps<Group, 1, kMaxJobs>(some, launch); });
}

}  // namespace samebits::exl3
