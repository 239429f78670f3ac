#include "ops/attention/kernels/row_warpgroups.cuh"
#include "ops/attention/window/kernels/key_loader.cuh"

extern template void samebits::attention::launch_merge(const samebits::window::Call&, const RowPartials&,
                                                       Stream);

namespace samebits::window {

void attend_by_warpgroups(const WindowAttention& op, const Launch& launch) {
  attention::row_warpgroups::launch<kSharedSize, KeyLoaders>(Call(op), launch);
}

}  // namespace samebits::window
