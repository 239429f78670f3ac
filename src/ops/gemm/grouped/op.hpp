#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/fp8_grouped.hpp"

namespace samebits::grouped {

std::span<const Variant<Fp8GroupedGemm>> contiguous_variants();
std::span<const Variant<Fp8MaskedGemm>> masked_variants();

}  // namespace samebits::grouped
