#pragma once

#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// x += delta, if there is one; then out = x / sqrt(mean(x^2) + epsilon) * weight along rows of D <= 16384.
// The last axis must be contiguous. Views of rank 3 may have any spacing on their first two axes, so
// [tokens, heads, head_size] can be cut from a fused qkv buffer; other ranks must be evenly spaced rows.
struct RmsNorm {
  static constexpr std::string_view kName = "rms_norm";

  TensorView x;       // [..., D] f32, bf16 or f16. With a delta it must be f32, and is updated in place.
  TensorView weight;  // [D] f32, bf16 or f16; or [heads, D] for x [tokens, heads, D]
  TensorView out;  // [..., D] f32, bf16 or f16, written. It may be the delta itself, or x if there is none.
  std::optional<TensorView> delta;  // [..., D] f32, bf16 or f16
  float epsilon = 1e-6F;
};

}  // namespace samebits
