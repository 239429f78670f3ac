#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/activation.hpp"
#include "samebits/exl3.hpp"

namespace samebits {

// An Exl3Linear with the passes on either side of it, which with many rows spares them their trips through
// memory. It has the bits of the separate ops.
struct FusedExl3Linear {
  static constexpr std::string_view kName = "fused_exl3_linear";

  Exl3Linear linear;
  // If given, linear.x is the gate, and the input is their SwiGlu. Both are bf16 or f16, as that input is.
  std::optional<TensorView> up;
  Activation activation;
  bool adds = false;  // linear.out is f32, and the result is added to it.
};

// They are those of Exl3Linear that work in tiles.
std::span<const Variant<FusedExl3Linear>> fused_exl3_linear_variants();

}  // namespace samebits
