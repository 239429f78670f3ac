#pragma once

#include "samebits/fp8.hpp"

namespace samebits::fp8 {

// Needs checked, non-empty arguments on the CPU.
void gemm_twin(const Fp8Gemm& op);

}  // namespace samebits::fp8
