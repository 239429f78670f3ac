#include "ops/gemm/grouped/kernels/kernel.cuh"

namespace samebits::grouped {

template void launch_format<E4m3>(const Product&, const Schedule&, const Launch&);

}  // namespace samebits::grouped
