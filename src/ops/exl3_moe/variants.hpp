#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/moe.hpp"

namespace samebits::exl3_moe {

std::span<const Variant<Exl3Moe>> kernel_variants();

}  // namespace samebits::exl3_moe
