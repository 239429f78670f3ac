#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/dense.hpp"

namespace samebits {

std::span<const Variant<HeadGemm>> head_gemm_variants();

}  // namespace samebits
