#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/activation.hpp"
#include "samebits/fused.hpp"

namespace samebits {

std::span<const Variant<SwiGlu>> swiglu_kernels();
std::span<const Variant<SwiGluQuantize>> swiglu_quantize_kernels();

}  // namespace samebits
