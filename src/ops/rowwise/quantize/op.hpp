#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

// Not included, since nvcc cannot compile every version of fmt.
class OverlapChecker;

// The outputs of an op that ends by quantizing activations of this shape.
void check_quantized(OverlapChecker& check, const TensorView& q, const TensorView& scale, const Dims& shape);

std::span<const Variant<Fp8Quantize>> fp8_quantize_kernels();
std::span<const Variant<Fp8QuantizeWeight>> fp8_quantize_weight_kernels();

}  // namespace samebits
