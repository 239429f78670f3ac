#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/rope.hpp"

namespace samebits {

std::span<const Variant<Rope>> rope_kernels();

}  // namespace samebits
