#pragma once

#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// The k best tokens of some rows of logits, best first, and the raw log-probabilities that Sample gives to
// them and to one more token. See docs/orders/sampling.md. All but `logits` are contiguous.
//
// Where there is no such token, the id is -1 and the log-probability is NaN: past the vocabulary, in a row
// that does not exist, and in one that holds NaN or +infinity, or nothing but -infinity.
struct TopLogprobs {
  static constexpr std::string_view kName = "top_logprobs";
  static constexpr int kMaxTokens = 64;  // k

  TensorView logits;           // [any, vocabulary] f32
  TensorView sources;          // [rows] i32: a row of `logits`.
  TensorView scored;           // [rows] i32: a token.
  TensorView scored_logprobs;  // [rows] f32, written
  TensorView ids;              // [rows, k] i32, written. k may be 0.
  TensorView logprobs;         // [rows, k] f32, written
};

std::span<const Variant<TopLogprobs>> top_logprobs_kernels();

}  // namespace samebits
