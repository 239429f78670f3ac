#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/top_k.hpp"

namespace samebits::top_k {

std::span<const Variant<TopK>> kernels();

}  // namespace samebits::top_k
