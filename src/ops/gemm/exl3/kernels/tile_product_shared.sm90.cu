#include "ops/gemm/exl3/kernels/tile_product.cuh"

namespace samebits::exl3 {

template void launch_tile_product<16, true>(Jobs, const Launch&);
template void launch_tile_product<32, true>(Jobs, const Launch&);
template void launch_tile_product<64, true>(Jobs, const Launch&);

}  // namespace samebits::exl3
