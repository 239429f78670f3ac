// The staged delta rule with bulk copies.
#include "ops/deltanet/kernels/staged_kernel.cuh"

namespace samebits::deltanet {

template void launch_shape<StagedShape<1, true>>(const NetCall&, const Staging&, Stream);
template void launch_shape<StagedShape<1, true, true>>(const NetCall&, const Staging&, Stream);
template void launch_shape<StagedShape<2, true>>(const NetCall&, const Staging&, Stream);
template void launch_shape<StagedShape<3, true>>(const NetCall&, const Staging&, Stream);

}  // namespace samebits::deltanet
