// Matrices of one shape, one for each group or expert, at any even spacing.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/matrix.hpp"

namespace samebits {
class Checker;
}

namespace samebits::gemm {

struct Stack {
  Matrix first;
  std::int64_t stride_bytes = 0;

  [[nodiscard]] SAMEBITS_HD Matrix operator[](std::int64_t index) const {
    Matrix matrix = first;
    matrix.data += index * stride_bytes;
    return matrix;
  }
};

// One index of the first axis, without that axis.
TensorView member_of(const TensorView& stack, std::int64_t index);

// Needs a view that passed check_stack(). The members of one of rank 2 are single rows.
Stack as_stack(const TensorView& view);

// `shape` has at least one member.
void check_stack(Checker& check, std::string_view name, const TensorView& view, const Dims& shape);

// The same for weights, which a GPU reads in place and so needs on 16-byte boundaries.
void check_weight_stack(Checker& check, std::string_view name, const TensorView& view, const Dims& shape);

}  // namespace samebits::gemm
