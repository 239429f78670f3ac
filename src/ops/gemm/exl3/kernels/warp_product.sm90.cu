#include "ops/gemm/exl3/kernels/warp_product.cuh"

namespace samebits::exl3 {

void launch_warp_product(Jobs jobs, const Launch& launch, int rows) {
  with_width_group(jobs.front().problem.weights, [&]<class Group>(Group) {
    if (rows == 8) return launch_warps<Group, 1>(jobs, launch);
    launch_warps<Group, 2>(jobs, launch);
  });
}

}  // namespace samebits::exl3
