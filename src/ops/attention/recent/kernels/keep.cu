#include "ops/attention/recent/op.hpp"
#include "ops/rowwise/kernels/by_item.cuh"

namespace samebits::attention {

std::span<const Variant<KeepRecent>> keep_variants() { return variant_by_item<KeepRecent, KeepRule>(); }

}  // namespace samebits::attention
