#include "ops/exl3_moe/product_kernel.cuh"

namespace samebits::exl3_moe {

template void launch_product<16>(const Layer&, const Product&, const Launch&);
template void launch_product<32>(const Layer&, const Product&, const Launch&);

}  // namespace samebits::exl3_moe
