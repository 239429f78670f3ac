#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/activation.hpp"
#include "samebits/exl3_linears.hpp"

namespace samebits {

// Two Exl3Linear calls and SwiGlu, for few rows, with the activation in the launch that transforms the
// outputs. Both layers name one output, in bf16 or f16. Each result is narrowed to that type, and it gets
// their activation.
struct Exl3SwiGlu {
  static constexpr std::string_view kName = "exl3_swiglu";
  static constexpr std::int64_t kMaxRows = 256;

  Exl3Linear gate;
  Exl3Linear up;
  Activation activation;
};

// Whether it takes these rows, and the layers alone would have such a launch too.
bool saves_launch(const Exl3SwiGlu& op);

// They are those of Exl3Linears that have such a launch.
std::span<const Variant<Exl3SwiGlu>> exl3_swiglu_variants();

}  // namespace samebits
