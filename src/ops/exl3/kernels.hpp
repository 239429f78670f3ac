#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/exl3.hpp"

namespace samebits::exl3 {

std::span<const Variant<Exl3Decode>> decode_variants();
std::span<const Variant<Exl3Linear>> linear_variants();

}  // namespace samebits::exl3
