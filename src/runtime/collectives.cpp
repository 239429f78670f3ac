#include "runtime/collectives.hpp"

#include <algorithm>

#include "ops/rowwise/split/op.hpp"

namespace samebits {

void Collectives::copy_parts(const Shares& columns, const TensorView& matrix, const TensorView& parts,
                             bool joins) {
  for (int first = 0; first < ranks_; first += SplitColumns::kMaxParts) {
    const int count = std::min(ranks_ - first, SplitColumns::kMaxParts);
    const auto edges = columns.edges().begin() + first;
    (*this)(SplitColumns{matrix, parts.slice(0, first, count), {edges, edges + count + 1}, joins});
  }
}

void Collectives::join(const Shares& columns, const TensorView& matrix) {
  const std::int64_t rows = matrix.shape[0];
  if (rows * columns.total() == 0) return;
  if (rows == 1 && columns.widest() * ranks_ == columns.total())  // The parts already lie end to end.
    return all_gather(TensorView::packed(matrix.data, matrix.dtype, {columns.total()}, matrix.device));

  const TensorView parts = in_transit(matrix.dtype, {ranks_, rows, round_up(columns.widest(), kPadding)});
  const Share own = columns.of(rank_);
  (*this)(SplitColumns{matrix, parts.slice(0, rank_, 1), {own.first, own.end()}});
  all_gather(parts);
  copy_parts(columns, matrix, parts, /*joins=*/true);
}

TensorView Collectives::exchange(const Shares& columns, const TensorView& matrix) {
  const std::int64_t ranks = ranks_;
  const TensorView both =
      in_transit(matrix.dtype, {2 * ranks, matrix.shape[0], round_up(columns.widest(), kPadding)});
  const TensorView sent = both.slice(0, 0, ranks);
  const TensorView received = both.slice(0, ranks, ranks);
  copy_parts(columns, matrix, sent, /*joins=*/false);
  if (both.elements() > 0) all_to_all(sent, received);
  return received.reshape({ranks * matrix.shape[0], both.shape[2]})
      .slice(1, 0, round_up(columns.of(rank_).count, kPadding));
}

}  // namespace samebits
