#include "ops/attention/lend/op.hpp"
#include "ops/rowwise/kernels/by_item.cuh"

namespace samebits::attention {

std::span<const Variant<LendRows>> lend_variants() { return variant_by_item<LendRows, LendRule>(); }

}  // namespace samebits::attention
