#include "ops/exl3/tile_product.cuh"

namespace samebits::exl3 {

template void launch_tile_product<128>(Jobs, const Launch&);
template void launch_tile_product<256>(Jobs, const Launch&);

}  // namespace samebits::exl3
