// The batches of the ops that keep a ring of their inputs.
#pragma once

#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

// Each request has the same number of rows, and the slot of its own place, so that requests can be cut out.
struct RecurrentBatch {
  int requests;
  int rows_each;
  int max_drafts;

  // Request 1 starts its sequence. Where there are many, request 3 is padding and request 5 is invalid.
  struct Request {
    int first;
    int settled_before;
    int settled_after;
    bool is_padding;
    bool is_invalid;
  };

  [[nodiscard]] std::int64_t rows() const { return std::int64_t{requests} * rows_each; }
  [[nodiscard]] Request request(int draw, std::int64_t index) const;
  // qo_indptr, positions and states; and if `settles`, settled_before and settled_after.
  [[nodiscard]] std::vector<Operand> descriptions(bool settles) const;
};

// The inputs of draw 0 by position, and the rings that the call should leave.
class RecurrentInputs {
 public:
  // `rows` are the call's, and fill the start of the rings' rows.
  RecurrentInputs(const RecurrentBatch& batch, std::vector<double> rows, const TensorView& history);

  [[nodiscard]] std::vector<double> at(int request, int position) const;
  [[nodiscard]] Expectation history_after() const;

 private:
  [[nodiscard]] std::int64_t kept(int request, int position) const;

  RecurrentBatch batch_;
  std::vector<double> rows_;
  std::vector<double> history_;
  Dims shape_;
  std::int64_t width_;
};

}  // namespace samebits::contract
