// What the cases of all ops that end in the activation quantizer share.
#pragma once

#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

// With "q" and "scale".
std::vector<Operand> with_quantized_outputs(std::vector<Operand> operands, std::int64_t rows,
                                            std::int64_t width);

// Those two, for an input that is within its bound of float64 before it is narrowed to `dtype`.
std::vector<Expectation> quantized(const Expectation& input, DType dtype, std::int64_t width, bool ue8m0);

}  // namespace samebits::contract
