#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/norm.hpp"

namespace samebits {

std::span<const Variant<RmsNorm>> rms_norm_kernels();

}  // namespace samebits
