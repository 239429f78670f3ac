#include "ops/moe/deal/op.hpp"
#include "ops/rowwise/kernels/by_item.cuh"

namespace samebits::moe {

std::span<const Variant<DealRoutes>> deal_variants() { return variant_by_item<DealRoutes, DealRule>(); }

}  // namespace samebits::moe
