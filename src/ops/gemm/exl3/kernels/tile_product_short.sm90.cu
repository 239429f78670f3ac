#include "ops/gemm/exl3/kernels/tile_product.cuh"

namespace samebits::exl3 {

template void launch_tile_product<16, false>(Jobs, const Launch&);
template void launch_tile_product<32, false>(Jobs, const Launch&);
template void launch_tile_product<64, false>(Jobs, const Launch&);

}  // namespace samebits::exl3
