#pragma once

#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/dense.hpp"

namespace samebits::dense {

// Needs checked, non-empty arguments on the CPU.
void gemm_twin(const DenseGemm& op, bool adds = false);

std::span<const Variant<DenseGemm>> gemm_variants();

// For a shape that the tuning table lacks.
std::string_view estimate_gemm_variant(const DenseGemm& op);

}  // namespace samebits::dense
