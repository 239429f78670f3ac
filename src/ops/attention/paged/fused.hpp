// Paged attention as a layer calls it: with what lies between it and the projections.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/attention.hpp"

namespace samebits {

// What RopeCacheWrite takes, for rows whose positions and slots are those that attention's tables give them.
// No other request may list those slots' pages, since its blocks would not wait for them.
struct NewTokens {
  TensorView k;
  TensorView v;
  TensorView table;  // Its rotary size is a multiple of 16.
  std::optional<TensorView> q_norm;
  std::optional<TensorView> k_norm;
  float epsilon = 1e-6F;
};

// RopeCacheWrite if there are `new_tokens`, but leaving the queries as they came; that is quick only in
// decoding. Then `attention`, then OutputGate if there is a gate, then Fp8Quantize if there is a `q`. The
// last of these that does not quantize leaves its result in attention.out, but a gate before the quantizer
// leaves none.
struct FusedAttention {
  static constexpr std::string_view kName = "fused_attention";

  PagedAttention attention;         // Its output is in the dtype of its queries, with the heads side by side.
  std::optional<TensorView> gate;   // As for OutputGate.
  std::optional<TensorView> q;      // [rows, heads * head_size] e4m3, written
  std::optional<TensorView> scale;  // As for Fp8Quantize; exactly when there is a `q`.
  bool ue8m0 = false;
  // No unfinished kernel writes the four index arrays, the tokens before a request's rows, RoPE's table
  // or the norms, so those can be read beside the kernel before.
  bool constant_past = false;
  std::optional<NewTokens> new_tokens;
};

// Whether `new_tokens` would save time, where RoPE has this table.
bool takes_new_tokens(const PagedAttention& op, const TensorView& table);

// The steps after attention, as ops of their own.
void run_epilogue(const FusedAttention& op, const Launch& launch);

std::span<const Variant<FusedAttention>> fused_attention_kernels();

}  // namespace samebits
