// The kernels in which a cluster shares each row.
#include "ops/select/top_k/kernels/tile_kernel.cuh"

namespace samebits::top_k {

template void launch_tiles<8, true>(const TopK&, Partition, Stream);
template void launch_tiles<16, true>(const TopK&, Partition, Stream);

}  // namespace samebits::top_k
