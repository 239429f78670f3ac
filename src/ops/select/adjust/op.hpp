#pragma once

#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// Copies rows of logits with biases, penalties, a mask and min-p applied, for Sample to draw from. See
// docs/orders/sampling.md. The arrays are read where they live, and never cause an access outside the views.
// All but `logits` and `out` are contiguous.
struct AdjustLogits {
  static constexpr std::string_view kName = "adjust_logits";

  TensorView logits;   // [any, vocabulary] f32
  TensorView sources;  // [rows] i32: a row of `logits`. One that does not exist gives NaN.
  // [rows, 2] i32: the first of a row's edits, and their end. They must name distinct tokens.
  TensorView edit_ranges;
  TensorView edit_tokens;  // [edits] i32. One outside the vocabulary has no effect.
  // [edits] i32: how often the completion has the token; or 0 if only the prompt has it, and -1 if neither.
  TensorView edit_counts;
  TensorView edit_biases;   // [edits] f32
  TensorView penalties;     // [rows, 3] f32: repetition, frequency and presence.
  TensorView mask_rows;     // [rows] i32: a row of `masks`. One that does not exist allows all.
  TensorView masks;         // [any, ceil(vocabulary / 32)] i32: bit t % 32 of word t / 32 allows token t.
  TensorView min_p;         // [rows] f32. Unless it and the temperature are positive, it keeps all.
  TensorView temperatures;  // [rows] f32
  TensorView out;           // [rows, vocabulary] f32, written
};

std::span<const Variant<AdjustLogits>> adjust_logits_kernels();

}  // namespace samebits
