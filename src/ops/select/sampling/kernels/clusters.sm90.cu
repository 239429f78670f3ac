// The kernels in which a cluster shares each row.
#include "ops/sampling/greedy_kernel.cuh"
#include "ops/sampling/sample_kernel.cuh"

namespace samebits {

template void greedy::launch_choice<greedy::kClusterBlocks>(const GreedyChoice&, const Launch&);
template void sampling::launch_rows<true>(const Sample&, int, Stream);

}  // namespace samebits
