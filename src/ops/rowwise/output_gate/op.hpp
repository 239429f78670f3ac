#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/output_gate.hpp"

namespace samebits {

std::span<const Variant<OutputGate>> output_gate_kernels();
std::span<const Variant<OutputGateQuantize>> output_gate_quantize_kernels();

}  // namespace samebits
