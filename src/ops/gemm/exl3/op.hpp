// The checks of an EXL3 layer's tensors, and the twins and variants of its ops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/exl3.hpp"
#include "samebits/exl3_linears.hpp"

namespace samebits {
class Argument;
class Checker;
}  // namespace samebits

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

void decode_twin(const Exl3Decode& op);
void linear_twin(const Exl3Linear& op, bool adds = false);

std::span<const Variant<Exl3Decode>> decode_variants();
std::span<const Variant<Exl3Linear>> linear_variants();
std::span<const Variant<Exl3Linears>> linears_variants();

}  // namespace samebits::exl3
