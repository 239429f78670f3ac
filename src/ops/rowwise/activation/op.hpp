#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/activation.hpp"
#include "samebits/fused.hpp"

namespace samebits {

// Not included, since nvcc cannot compile every version of fmt.
class Checker;

void check_activation(const Checker& check, const Activation& activation);

std::span<const Variant<SwiGlu>> swiglu_kernels();
std::span<const Variant<SwiGluQuantize>> swiglu_quantize_kernels();

}  // namespace samebits
