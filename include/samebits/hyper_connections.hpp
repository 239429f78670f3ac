// Hyper-connections: a residual of four f32 streams, which are mixed into each sublayer's input, and take its
// output back with a weight for each stream. With N the normed streams of a row, joined:
//
//   low = silu(down N / 4)
//   out = mean over c of sigmoid(up low)_c * N_c
//   injection = 2 sigmoid(inject N / 4)
//
// A model runs:
//
//   HyperInject{streams, embedding}                                 every stream becomes the embedding
//   HyperMix{streams, ..., out, .next_injection = w}                y = sublayer(out)
//   HyperMix{streams, ..., out, .y = y, .injection = w, .next_injection = w}     and so on
//   HyperInject{streams, y, w}                                      only if something else needs the streams
//   HyperMix{streams, ..., out, .y = y, .injection = w}             the last has no `inject`
//
// HyperMix takes 16-bit weights. For other formats, or sizes past its limits, a mix is these steps:
//
//   HyperInject;  RmsNorm{streams, norm_weight, normed};  the linear layers down and inject, to f32;
//   HyperGates;  the linear layer up, to f32;  HyperMean
//
// H is a multiple of 8. Rows may have any even spacing, but are packed inside. They start on 16-byte
// boundaries, except in HyperGates and in injections. An output shares no memory with another argument.
#pragma once

#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

inline constexpr int kHyperStreams = 4;

// streams[:, c] += injection[:, c] * y; or, without an injection, streams[:, c] = y.
struct HyperInject {
  static constexpr std::string_view kName = "hyper_inject";

  TensorView streams;                   // [rows, 4, H] f32, updated in place
  TensorView y;                         // [rows, H] f32, bf16 or f16
  std::optional<TensorView> injection;  // [rows, 4] f32
};

// A whole mix, after a HyperInject if there is a `y`. On a GPU it needs a workspace.
struct HyperMix {
  static constexpr std::string_view kName = "hyper_mix";
  static constexpr int kMaxWidth = 4096;  // H, which is a multiple of 64 here.
  static constexpr int kMaxRank = 320;    // R, which is a multiple of 16.

  TensorView streams;      // [rows, 4, H] f32, updated in place if there is a `y`
  TensorView norm_weight;  // [4, H] f32, bf16 or f16: the whole factor, as in RmsNorm
  TensorView down;         // [R, 4 H] bf16 or f16
  TensorView up;           // [4 H, R], the dtype of down
  TensorView out;          // [rows, H] f32, bf16 or f16, written

  // Both or neither: the last sublayer's output, and the weights that its mix gave.
  std::optional<TensorView> y;          // [rows, H] f32, bf16 or f16
  std::optional<TensorView> injection;  // [rows, 4] f32

  // Both or neither.
  std::optional<TensorView> inject;          // [4, 4 H], the dtype of down
  std::optional<TensorView> next_injection;  // [rows, 4] f32, written. It may be `injection` itself.

  float epsilon = 1e-6F;
  bool constant_weights = false;  // As in Fp8Gemm, for norm_weight, down, up and inject.
};

// low = silu(down_sums / 4), and injection = 2 sigmoid(inject_sums / 4).
struct HyperGates {
  static constexpr std::string_view kName = "hyper_gates";

  TensorView down_sums;  // [rows, R] f32
  TensorView low;        // [rows, R] f32, bf16 or f16, written

  // Both or neither.
  std::optional<TensorView> inject_sums;  // [rows, 4] f32
  std::optional<TensorView> injection;    // [rows, 4] f32, written
};

// out = mean over c of sigmoid(logits[:, c]) * normed[:, c].
struct HyperMean {
  static constexpr std::string_view kName = "hyper_mean";

  TensorView logits;  // [rows, 4, H] f32, bf16 or f16
  TensorView normed;  // [rows, 4, H] f32, bf16 or f16
  TensorView out;     // [rows, H] f32, bf16 or f16, written
};

}  // namespace samebits
