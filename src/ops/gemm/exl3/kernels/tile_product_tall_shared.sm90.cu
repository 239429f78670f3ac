#include "ops/gemm/exl3/kernels/tile_product.cuh"

namespace samebits::exl3 {

template void launch_tile_product<256, true>(Jobs, const Launch&);

}  // namespace samebits::exl3
