// What the output gate's cases share with those of its quantizing form.
#pragma once

#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

// "attended" of this shape, and "both", which has each head's query and then its gate.
std::vector<Operand> output_gate_inputs(const Dims& shape, DType dtype);
TensorView gate_half(const Views& views);
Expectation gated_output(const Views& views);

}  // namespace samebits::contract
