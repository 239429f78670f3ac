// A checked TopK, as the twin and the kernels see it.
#pragma once

#include <cstdint>
#include <span>

#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "numerics/rank.hpp"
#include "samebits/top_k.hpp"

namespace samebits::top_k {

struct Call {
  Matrix scores;
  Matrix indices;
  const std::int32_t* lengths;  // Null: every score counts.
  int width;
  int chosen;

  [[nodiscard]] SAMEBITS_HD int length(std::int64_t row) const {
    const int given = lengths != nullptr ? lengths[row] : width;
    return given < 0 ? 0 : (given < width ? given : width);
  }
  [[nodiscard]] SAMEBITS_HD Rank rank(std::int64_t row, int index) const {
    return rank_of(load_float(scores.row(row), scores.dtype, index));
  }

  // The result of a row with no more than k scores. A caller writes slots first, first + step, and so on.
  SAMEBITS_HD void choose_all(std::int64_t row, int count, int first, int step) const {
    for (int slot = first; slot < chosen; slot += step)
      indices.row<std::int32_t>(row)[slot] = slot < count ? slot : -1;
  }
};

inline Call call_of(const TopK& op) {
  return {.scores = as_matrix(op.scores),
          .indices = as_matrix(op.indices),
          .lengths = op.lengths ? op.lengths->as<std::int32_t>() : nullptr,
          .width = static_cast<int>(op.scores.shape[1]),
          .chosen = static_cast<int>(op.indices.shape[1])};
}

std::span<const Variant<TopK>> kernels();

}  // namespace samebits::top_k
