#include "ops/rowwise/kernels/by_item.cuh"
#include "ops/rowwise/split/op.hpp"

namespace samebits {

std::span<const Variant<SplitColumns>> split_variants() { return variant_by_item<SplitColumns, SplitRule>(); }

}  // namespace samebits
