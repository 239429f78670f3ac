#include "ops/moe/exl3/kernels/product_kernel.cuh"

namespace samebits::exl3_moe {

template void launch_product<kTallestRows>(const Layer&, const Product&, const Launch&);

}  // namespace samebits::exl3_moe
