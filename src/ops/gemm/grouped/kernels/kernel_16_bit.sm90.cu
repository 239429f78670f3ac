#include "ops/gemm/grouped/kernels/kernel.cuh"

namespace samebits::grouped {

template void launch_format<Bf16>(const Product&, const Schedule&, const Launch&);
template void launch_format<F16>(const Product&, const Schedule&, const Launch&);

}  // namespace samebits::grouped
