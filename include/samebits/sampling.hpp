#pragma once

#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// The index of each row's largest logit, and the lowest such index on a tie. -0 equals +0, and NaN ranks
// below -infinity, so a row of NaN gives 0. Rows may have any even spacing.
struct GreedyChoice {
  static constexpr std::string_view kName = "greedy_choice";

  TensorView logits;  // [rows, vocabulary] f32, vocabulary > 0
  TensorView ids;     // [rows] i32, contiguous, written
};

}  // namespace samebits
