#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/activation.hpp"

namespace samebits {

std::span<const Variant<SwiGlu>> swiglu_kernels();

}  // namespace samebits
