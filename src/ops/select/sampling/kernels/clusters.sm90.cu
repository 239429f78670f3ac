// The kernels in which a cluster shares each row.
#include "ops/select/sampling/kernels/greedy_kernel.cuh"
#include "ops/select/sampling/kernels/sample_kernel.cuh"

namespace samebits {

template void greedy::launch_choice<greedy::kClusterBlocks>(const GreedyChoice&, const Launch&);
template void sampling::launch_rows<true>(const Sample&, int, Stream);

}  // namespace samebits
