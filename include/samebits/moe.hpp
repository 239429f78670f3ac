// Mixture-of-experts layers. A route is one of a token's k choices, and computes
//
//   down(activation(gate(x), up(x)))
//
// with the bits of its format's linear op. A token's routes are weighted and added in slot order.
//
// On a GPU these ops need a workspace. Its size depends on shapes alone, never on the routes, and grows with
// the tokens up to `capacity`: what plan() asks for that many serves every call and variant.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/activation.hpp"
#include "samebits/exl3_experts.hpp"
#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

inline constexpr std::int64_t kMaxExperts = 1024;
inline constexpr std::int64_t kMaxExpertsPerToken = 16;

// What a layer computes on its way, for inspection: packed f32, written. A token has S slots, which is k
// times the pieces of an expert. Skipped slots get zeros.
struct MoeCaptures {
  std::optional<TensorView> fc1;        // [T, S, 2 I], gate first
  std::optional<TensorView> activated;  // [T, S, I]
  std::optional<TensorView> fc2;        // [T, S, H], before the route's weight
};

// The part of a call that is the same for every format. Rows may have any even spacing.
struct MoeTokens {
  TensorView x;        // [T, H] f32, bf16 or f16
  TensorView ids;      // [T, k] i32. A slot whose id is outside [0, E) is skipped, whatever its weight.
  TensorView weights;  // [T, k] f32
  TensorView out;      // [T, H] f32, bf16 or f16, written
  Activation activation;
  // It may be `out` itself.
  std::optional<TensorView> shared;       // [T, H] f32, bf16 or f16: a shared expert's output, added last
  std::optional<TensorView> shared_gate;  // [T, 1] f32, bf16 or f16: `shared` is weighted by its sigmoid
  std::int64_t capacity = 3072;           // More tokens than this are taken in parts, with the same bits.
  MoeCaptures captures;
};

// Widths may differ by expert and by projection. H may lack the padding of its last block; I includes it.
struct Exl3Moe {
  static constexpr std::string_view kName = "exl3_moe";

  MoeTokens tokens;
  Exl3ExpertViews experts;  // No unfinished work on the stream may write them.
};

// One projection of every expert. Experts may have any even spacing, so gate and up can be the halves of one
// fused tensor.
struct StackedWeights {
  TensorView weight;                // [E, N, K]
  std::optional<TensorView> scale;  // [E, ceil(N / 128), ceil(K / 128)] f32, exactly when the weight is e4m3
  std::optional<TensorView> bias;   // [E, N] f32, bf16 or f16
};

// x and the activation are quantized as by Fp8Quantize.
struct Fp8Moe {
  static constexpr std::string_view kName = "fp8_moe";

  MoeTokens tokens;
  StackedWeights gate;  // [E, I, H] e4m3
  StackedWeights up;    // [E, I, H] e4m3
  StackedWeights down;  // [E, H, I] e4m3
  bool ue8m0 = false;
};

// The activation is narrowed to the weights' dtype, which is also that of x.
struct DenseMoe {
  static constexpr std::string_view kName = "dense_moe";

  MoeTokens tokens;
  StackedWeights gate;  // [E, I, H] bf16 or f16
  StackedWeights up;    // [E, I, H]
  StackedWeights down;  // [E, H, I]
};

}  // namespace samebits
