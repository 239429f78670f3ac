#pragma once

#include <cstdint>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// How a gated MLP joins its two projections.
struct Activation {
  enum class Kind : std::uint8_t {
    swiglu,          // silu(gate) * up
    clamped_swiglu,  // gpt-oss: g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within it
    gelu,            // gelu(gate) * up
    gelu_tanh,       // The same with gelu's tanh form.
    limited_swiglu,  // silu(g) * u, with g at most `limit` and u within it
  };

  Kind kind = Kind::swiglu;
  float alpha = 1.702F;
  float limit = 7.0F;
};

// out = silu(gate) * up, or another activation. Leading axes are flattened to rows, which may have any even
// spacing: gate and up can be the halves of one buffer.
struct SwiGlu {
  static constexpr std::string_view kName = "swiglu";

  TensorView gate;  // [..., I] f32, bf16 or f16
  TensorView up;    // [..., I], the dtype of gate
  TensorView out;   // [..., I] f32, bf16 or f16, written. It may be gate or up itself.
  Activation activation;
};

}  // namespace samebits
