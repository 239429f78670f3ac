#pragma once

#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "ops/moe/call.hpp"

namespace samebits {

inline constexpr int kMxfp4Block = 32;

// One projection of every expert. A weight is its e2m1 code times its block's e8m0 scale.
struct Mxfp4Weights {
  TensorView codes;   // [E, N, K / 2] u8, with the even column in the low nibble
  TensorView scales;  // [E, N, K / 32] u8
};

// DenseMoe's bits on the weights as they are narrowed to the dtype of x, which is bf16 or f16. H and I are
// multiples of 32.
struct Mxfp4Moe {
  static constexpr std::string_view kName = "mxfp4_moe";

  MoeTokens tokens;
  Mxfp4Weights gate;
  Mxfp4Weights up;
  Mxfp4Weights down;
};

namespace mxfp4 {

// Variants, by a block's rows and outputs.
inline constexpr std::string_view kShort = "mma_16x64";
inline constexpr std::string_view kTall = "mma_64x128";

inline moe::Sizes sizes_of(const Mxfp4Moe& op) {
  return {.experts = op.gate.codes.shape[0],
          .hidden = 2 * op.gate.codes.shape[2],
          .intermediate = op.gate.codes.shape[1]};
}

std::span<const Variant<Mxfp4Moe>> kernels();

}  // namespace mxfp4
}  // namespace samebits
