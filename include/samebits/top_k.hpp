// Exact selection of a row's largest scores. See docs/orders/top-k.md.
#pragma once

#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// The indices of each row's k largest scores, ascending, and then -1 where a row has fewer than k. Ties go to
// the lower index. -0 equals +0, and all NaNs are equal and above infinity. Rows may have any even spacing.
struct TopK {
  static constexpr std::string_view kName = "top_k";
  static constexpr int kMaxScores = 1 << 20;  // n
  static constexpr int kMaxChosen = 2048;     // k

  TensorView scores;                  // [rows, n] f32, bf16 or f16
  TensorView indices;                 // [rows, k] i32, written
  std::optional<TensorView> lengths;  // [rows] i32: how many of a row's scores count, clamped to [0, n]
};

}  // namespace samebits
