#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/fused.hpp"
#include "samebits/norm.hpp"

namespace samebits {

std::span<const Variant<RmsNorm>> rms_norm_kernels();
std::span<const Variant<RmsNormQuantize>> rms_norm_quantize_kernels();

}  // namespace samebits
