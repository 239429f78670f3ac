#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/dense.hpp"

namespace samebits {

bool fits_head_tiles(const HeadGemm& op);
template <int Size>
void launch_head_tiles(const HeadGemm& op, const Launch& launch);

std::string_view choose_head_gemm(const HeadGemm& op);
std::span<const Variant<HeadGemm>> head_gemm_variants();

}  // namespace samebits
