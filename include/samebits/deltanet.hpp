// The recurrent layers of Qwen's hybrid models. Prefill and decode have one order: docs/orders/deltanet.md.
//
// Request i owns rows [qo_indptr[i], qo_indptr[i + 1]): consecutive tokens, the first of them at the position
// that `positions` gives for its row. It keeps what later calls need in slot states[i], which no other
// request of the call may have. No slot needs clearing. To take back up to max_drafts tokens, which may span
// calls, just start the next call at an earlier position.
//
// The index arrays are read where the tensors live, and never cause an access outside the views. Results are
// unspecified if qo_indptr descends. A row is padding, and gets zeros, if no request owns it, or if its
// request has a negative slot or first position. It is invalid, and gets NaN, if its request's slot does not
// exist or its positions pass 2^30. Neither kind changes a slot.
//
// A call has at most 65535 requests, and max_drafts is at most 16.
//
// Rows are contiguous and may have any spacing, so they can be column ranges of one projection's output. All
// float tensors but a, b, a_log, dt_bias and scale have rows that start on 16-byte boundaries.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

inline constexpr int kConvTaps = 4;
inline constexpr int kDeltaHeadSize = 128;
inline constexpr int kDeltaChunk = 16;
inline constexpr int kDeltaQuad = 4;  // What stands for a chunk in numerics version 1.
inline constexpr int kMaxRecurrentDrafts = 16;

// out[t] = silu(the sum over i of weight[:, i] * x[t - (3 - i) * dilation]), with zeros before position 0.
struct CausalConv {
  static constexpr std::string_view kName = "causal_conv";

  TensorView x;             // [rows, channels] f32, bf16 or f16; channels is a multiple of 8
  TensorView weight;        // [channels, 4] f32, bf16 or f16, packed
  TensorView qo_indptr;     // [requests + 1] i32
  TensorView positions;     // [rows] i32
  TensorView states;        // [requests] i32
  TensorView history;       // conv_history_shape(), the dtype of x, updated
  TensorView out;           // [rows, channels] f32, bf16 or f16, written
  int dilation = 1;         // From 1 to 16.
  bool accumulate = false;  // Add the result to `out`, whose padding rows then stay as they are.
};

// Each slot is a ring of its latest inputs, that of position p at p % the ring's size.
inline Dims conv_history_shape(std::int64_t slots, std::int64_t channels, int dilation, int max_drafts) {
  return {slots, std::int64_t{kConvTaps - 1} * dilation + max_drafts, channels};
}

enum class NormGate : std::uint8_t { silu, sigmoid };

// Where a gated norm's result goes: to `out`, or through Fp8Quantize to `q` and `scale`, or both.
struct GatedOutput {
  std::optional<TensorView> out;     // [rows, heads * 128] f32, bf16 or f16, written
  std::optional<TensorView> q;       // [rows, heads * 128] e4m3, written
  std::optional<TensorView> scale;   // [rows, heads] f32, written
  DType normed_dtype = DType::bf16;  // bf16 or f16. The result is narrowed to it before it is quantized.
  bool ue8m0 = false;
};

// x / sqrt(mean(x^2) + epsilon) * weight * gate(z), for each head of 128.
struct GatedNorm {
  static constexpr std::string_view kName = "gated_norm";

  TensorView x;       // [rows, heads * 128] f32, bf16 or f16
  TensorView z;       // [rows, heads * 128] f32, bf16 or f16
  TensorView weight;  // [128] f32, bf16 or f16
  GatedOutput output;
  NormGate gate = NormGate::silu;
  float epsilon = 1e-6F;
};

// All of a delta-net layer between its projections: CausalConv of qkv into f32, the gated delta rule, and
// GatedNorm. Hv is a multiple of Hk and at most 1024, and value head i uses key head i / (Hv / Hk).
//
// A request's slot has taken in its first settled_before tokens for good; with 0 it counts as empty, whatever
// it holds. The tokens from there to its first row were drafts of earlier calls. Afterwards it has taken in
// settled_after tokens. `matrices` hold the settled tokens up to a multiple of kDeltaChunk, and all later
// ones are replayed from `history`, so the two belong together. With `first` and `end` the positions of its
// rows, a request is invalid unless
//
//   0 <= settled_before <= first <= settled_before + max_drafts, and
//   settled_before <= settled_after <= end <= settled_after + max_drafts.
//
// If qkv and the results (`out`, and `normed_dtype` with `q`) are all bf16, the rule takes a coarser and
// faster order. So a sequence must keep to the same types.
//
// A slot serves one numerics version. In version 1, rings may be 12 tokens shorter. A request without rows is
// left alone. On a GPU the op needs a workspace.
struct GatedDeltaNet {
  static constexpr std::string_view kName = "gated_delta_net";

  TensorView qkv;             // [rows, (2 Hk + Hv) * 128] f32, bf16 or f16
  TensorView z;               // [rows, Hv * 128] f32, bf16 or f16
  TensorView a;               // [rows, Hv], the dtype of qkv
  TensorView b;               // [rows, Hv], the dtype of qkv
  TensorView conv_weight;     // [(2 Hk + Hv) * 128, 4] f32, bf16 or f16, packed
  TensorView a_log;           // [Hv] f32, bf16 or f16
  TensorView dt_bias;         // [Hv] f32, bf16 or f16
  TensorView norm_weight;     // [128] f32, bf16 or f16
  TensorView qo_indptr;       // [requests + 1] i32
  TensorView positions;       // [rows] i32
  TensorView states;          // [requests] i32
  TensorView settled_before;  // [requests] i32
  TensorView settled_after;   // [requests] i32
  TensorView matrices;        // delta_matrices_shape() f32, updated. Only axis 0 may have gaps.
  TensorView history;         // delta_history_shape(), the dtype of qkv, updated. It sets max_drafts.
  GatedOutput output;
  NormGate gate = NormGate::silu;
  float epsilon = 1e-6F;  // Of the gated norm.
};

inline Dims delta_matrices_shape(std::int64_t slots, std::int64_t value_heads) {
  return {slots, value_heads, kDeltaHeadSize, kDeltaHeadSize};
}

// A row of the ring holds qkv, a and b, and is padded to a multiple of 8 values.
inline Dims delta_history_shape(std::int64_t slots, std::int64_t key_heads, std::int64_t value_heads,
                                int max_drafts) {
  const std::int64_t width = (2 * key_heads + value_heads) * kDeltaHeadSize + (2 * value_heads + 7) / 8 * 8;
  return conv_history_shape(slots, width, 1, max_drafts + kDeltaChunk - 1);
}

}  // namespace samebits
