#pragma once

#include "samebits/dense.hpp"

namespace samebits::dense {

// Needs checked, non-empty arguments on the CPU.
void gemm_twin(const DenseGemm& op);

}  // namespace samebits::dense
