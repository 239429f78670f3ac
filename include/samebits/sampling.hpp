#pragma once

#include <cstdint>
#include <optional>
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

// Draws a token for each row of logits, by the Gumbel-max rule with counter-based noise: a token's noise
// depends on the row's seed and position and on the token's id, and on nothing else.
//
// The settings are arrays, so they may change between replays of a graph. All but `logits` are contiguous.
// A row that holds NaN or +infinity, or nothing but -infinity, gets GreedyChoice's id and NaN
// log-probabilities. docs/orders/sampling.md defines the noise, and the result of every setting.
struct Sample {
  static constexpr std::string_view kName = "sample";
  static constexpr std::int64_t kMaxVocabulary = std::int64_t{1} << 20;

  TensorView logits;        // [rows, vocabulary] f32
  TensorView temperatures;  // [rows] f32. Unless it is positive, the row takes GreedyChoice's id.
  TensorView top_k;         // [rows] i32. Unless it is positive, it keeps all.
  // [rows] f32, applied after temperature and top-k: the fewest of the best tokens whose probability reaches
  // it, and at least one. Unless it is below 1, it keeps all.
  TensorView top_p;
  TensorView seeds;      // [rows] i64
  TensorView positions;  // [rows] i32
  // [rows] i32: the token whose log-probabilities to give. Where it is negative or absent, the drawn one.
  // Past the vocabulary, they are NaN. It has no effect on the draw.
  std::optional<TensorView> scored;
  TensorView ids;  // [rows] i32, written
  // [rows, 2] f32, written: before temperature, top-k and top-p, and after them. For a greedy row the second
  // is 0 at its id, and -infinity elsewhere.
  TensorView logprobs;
};

}  // namespace samebits
