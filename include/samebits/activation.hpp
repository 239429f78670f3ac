#pragma once

#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// out = silu(gate) * up. Leading axes are flattened to rows, which may have any even spacing: gate and up can
// be the halves of one buffer.
struct SwiGlu {
  static constexpr std::string_view kName = "swiglu";

  TensorView gate;  // [..., I] f32, bf16 or f16
  TensorView up;    // [..., I], the dtype of gate
  TensorView out;   // [..., I] f32, bf16 or f16, written. It may be gate or up itself.
};

}  // namespace samebits
