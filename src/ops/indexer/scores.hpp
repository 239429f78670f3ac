// Scoring as the twin and the kernels see it: a window of a checked call's rows.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "ops/indexer/batch.hpp"
#include "samebits/op.hpp"

namespace samebits::indexer {

// How many blocks a row sees.
SAMEBITS_HD int visible_blocks(int context) {
  return context == kInvalidRow ? kInvalidRow : context / kIndexBlockTokens;
}

struct ScoreCall {
  // Row 0 of the two outputs belongs to row `first_row` of the op, and they say how many rows are scored.
  template <class Op>
  ScoreCall(const Op& op, const TensorView& score_rows, const TensorView& row_lengths,
            std::int64_t first_row = 0)
      : batch(op, op.max_kv_length),
        q(as_head_rows(op.q)),
        scores(as_matrix(score_rows)),
        lengths(row_lengths.as<int>()) {
    batch.window_first = static_cast<int>(first_row);
    batch.window_end = static_cast<int>(first_row + row_lengths.shape[0]);
  }

  [[nodiscard]] SAMEBITS_HD float* scores_of(int row) const {
    return scores.row<float>(row - batch.window_first);
  }
  [[nodiscard]] SAMEBITS_HD int& length_of(int row) const { return lengths[row - batch.window_first]; }

  Batch batch;
  HeadRows q;
  Matrix scores;
  int* lengths;
};

void scores_twin(const ScoreCall& call);

}  // namespace samebits::indexer
