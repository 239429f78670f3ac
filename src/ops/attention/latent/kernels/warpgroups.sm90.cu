#include "ops/attention/kernels/row_warpgroups.cuh"
#include "ops/attention/latent/kernels/row_loader.cuh"

extern template void samebits::attention::launch_merge(const samebits::latent::Call&, const RowPartials&,
                                                       Stream);

namespace samebits::latent {

void attend_by_warpgroups(const Call& call, const Launch& launch) {
  attention::row_warpgroups::launch<kLatentRowSize, RowLoaders>(call, launch);
}

}  // namespace samebits::latent
