#pragma once

#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/fp8.hpp"

namespace samebits::fp8 {

// Needs checked, non-empty arguments on the CPU.
void gemm_twin(const Fp8Gemm& op, bool adds = false);

std::span<const Variant<Fp8Gemm>> gemm_variants();

// For a shape that the tuning table lacks.
std::string_view estimate_gemm_variant(const Fp8Gemm& op);

}  // namespace samebits::fp8
