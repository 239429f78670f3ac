#include "ops/gemm/exl3/kernels/tile_product.cuh"

namespace samebits::exl3 {

template void launch_tile_product<128, false>(Jobs, const Launch&);
template void launch_tile_product<256, false>(Jobs, const Launch&);

}  // namespace samebits::exl3
