#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

std::span<const Variant<Fp8Quantize>> fp8_quantize_kernels();
std::span<const Variant<Fp8QuantizeWeight>> fp8_quantize_weight_kernels();

}  // namespace samebits
