#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/fused.hpp"
#include "samebits/norm.hpp"

namespace samebits {

// Not included, since nvcc cannot compile every version of fmt.
class Checker;

// For every op that holds an RMSNorm.
void check_epsilon(const Checker& check, float epsilon);

std::span<const Variant<RmsNorm>> rms_norm_kernels();
std::span<const Variant<RmsNormQuantize>> rms_norm_quantize_kernels();

}  // namespace samebits
