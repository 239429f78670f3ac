// Choosing experts. docs/orders/router.md gives each kind's arithmetic, and the models that use it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

enum class Scoring : std::uint8_t { softmax, sigmoid, sqrt_softplus };

// Experts that are fixed by the token, whatever the logits.
struct RouteHash {
  TensorView table;      // [V, k] i32. An entry outside [0, E) gives id -1 and weight 0.
  TensorView token_ids;  // [T] i32. One outside [0, V) marks a padding row.
};

// Each row's k best experts, best first, and their weights. Ties go to the lower index. A row that holds NaN
// or plus infinity, or nothing but minus infinity, gets ids 0 to k - 1 and weights 0. Rows may have any even
// spacing.
struct Route {
  static constexpr std::string_view kName = "route";
  static constexpr int kMaxExperts = 1024;
  static constexpr int kMaxChosen = 16;
  static constexpr int kMaxGroups = 32;

  TensorView logits;   // [T, E] f32, bf16 or f16
  TensorView weights;  // [T, k] f32, written
  TensorView ids;      // [T, k] i32, written
  Scoring scoring = Scoring::softmax;
  bool renormalize = true;  // Divides the chosen scores by their sum.
  float scale = 1.0F;       // Multiplies the weights last.
  // [E] f32. Experts are then chosen by score + bias in place of the logit. It never enters a weight.
  std::optional<TensorView> bias;
  // Experts form `groups` equal runs, and only the best `top_groups` of these are open. A group counts as its
  // largest logit, or with a bias as the sum of its two largest biased scores.
  int groups = 1;
  int top_groups = 1;
  std::optional<RouteHash> hash;
  std::optional<TensorView> padding;               // [T] u8. Where it is not zero, ids are -1 and weights 0.
  std::optional<TensorView> token_expert_indices;  // [T, k] i32, written: entry (t, j) is j T + t.
};

}  // namespace samebits
