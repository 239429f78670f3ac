#include "ops/attention/pool/op.hpp"
#include "ops/rowwise/kernels/by_item.cuh"

namespace samebits::attention {

std::span<const Variant<PoolBlocks>> pool_variants() { return variant_by_item<PoolBlocks, PoolRule>(); }

}  // namespace samebits::attention
