#include "ops/exl3_moe/variants.hpp"

namespace samebits::exl3_moe {

std::span<const Variant<Exl3Moe>> kernel_variants() { return {}; }

}  // namespace samebits::exl3_moe
