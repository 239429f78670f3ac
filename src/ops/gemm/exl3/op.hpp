// Checks of an EXL3 layer's tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/check.hpp"
#include "samebits/exl3.hpp"

namespace samebits::exl3 {

inline constexpr std::size_t kGpuAlignment = 16;

struct Sizes {
  std::int64_t k;
  std::int64_t n;
};

Sizes check_trellis(Checker& check, const TensorView& trellis, Exl3Codebook codebook);
void check_scales(Checker& check, std::string_view name, const TensorView& scales, std::int64_t size);

// Activations may lack the padding of their last block.
Argument check_activations(Checker& check, std::string_view name, const TensorView& view,
                           std::int64_t padded);

}  // namespace samebits::exl3
