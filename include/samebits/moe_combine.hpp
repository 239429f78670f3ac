// The last step of a mixture-of-experts layer by itself, for routes that were computed elsewhere, such as on
// other ranks. Given the rows of MoeCaptures::fc2, wherever they lie, it has the bits of the whole layer.
//
// On a GPU it needs a workspace of 16 bytes a slot.
#pragma once

#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// out[t] = the sum over slots s, in ascending order, of weights[t, s] * routes[rows[t, s]].
// H is a multiple of 8, up to 2^20. S is from 1 to 128: each piece of an expert takes a slot.
struct MoeCombine {
  static constexpr std::string_view kName = "moe_combine";

  TensorView routes;   // [R, H] f32. Its rows start on 16-byte boundaries.
  TensorView rows;     // [T, S] i32. A slot whose row is outside [0, R) is skipped, whatever its weight.
  TensorView weights;  // [T, S] f32
  TensorView out;      // [T, H] f32, bf16 or f16, written
  std::optional<TensorView> shared;       // [T, H] f32, bf16 or f16: a shared expert's output, added last
  std::optional<TensorView> shared_gate;  // [T, 1] f32, bf16 or f16: `shared` is weighted by its sigmoid
};

}  // namespace samebits
