#pragma once

#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

// The cases of Fp8Gemm, or of DenseGemm. Both have the same shapes.
std::vector<Case> gemm_cases(bool fp8);

// For those cases: float64, with the bound of docs/contract.md.
Expectation gemm_expectation(const Views& views, bool with_16_bits);

}  // namespace samebits::contract
