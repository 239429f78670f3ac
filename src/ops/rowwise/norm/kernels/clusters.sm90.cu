// The norms by a cluster.
#include "ops/rowwise/norm/kernels/long_row.cuh"

namespace samebits::norm {

template void launch_plain<ResidualCluster>(const NormOperands&, int, Stream);
template void launch_quantizing<ResidualCluster>(const NormOperands&, const QuantizedRows&, int, Stream);

}  // namespace samebits::norm
