// The batches of the ops that read RecentRows.
#pragma once

#include <cstdint>
#include <vector>

#include "harness/spec.hpp"
#include "ops/attention/recent/op.hpp"

namespace samebits::contract {

// Each request has as many rows, and the ring of its own place, so that requests can be cut out.
struct RecentBatch {
  std::vector<int> firsts;  // The position of each one's first row, or -1 for padding.
  int rows_each = 1;

  [[nodiscard]] std::int64_t rows() const { return std::ssize(firsts) * rows_each; }

  // "positions" and "requests".
  [[nodiscard]] std::vector<Operand> places() const;
  // "kv_indptr" and "kv_indices", over the pages of TokenPages.
  [[nodiscard]] std::vector<Operand> page_tables() const;
  // "qo_indptr", "states", "rows" and then "rings".
  [[nodiscard]] std::vector<Operand> recent_rows(DType dtype, std::int64_t width,
                                                 std::int64_t ring_size) const;

  // What the request of `row` has at `position`, in draw 0.
  [[nodiscard]] std::vector<double> token(const Views& views, std::int64_t row, int position) const;
};

RecentRows recent_in(const Views& views);

inline void append(std::vector<Operand>& operands, const std::vector<Operand>& more) {
  operands.insert(operands.end(), more.begin(), more.end());
}

}  // namespace samebits::contract
