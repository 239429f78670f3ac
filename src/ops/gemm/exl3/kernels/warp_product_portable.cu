#include "ops/gemm/exl3/kernels/warp_product.cuh"

namespace samebits::exl3 {

void launch_portable_warp_product(Jobs jobs, const Launch& launch) {
  const WarpLaunch warps = share_out_warps<1, kMaxJobs>(jobs, launch);
  launch_kernel<warp_product<RegisterColumn<true>, AllWidths, 1, kMaxJobs>>(warps.grid, launch.stream,
                                                                            warps.all);
}

}  // namespace samebits::exl3
