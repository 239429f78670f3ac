// An addition on either device, for building faults and baselines out of real ops.
#pragma once

#include "core/matrix.hpp"
#include "numerics/formats.hpp"
#include "samebits/tensor.hpp"

namespace samebits::contract {

class Session;

// out = left + right in f32, narrowed once. `out` may be either of them.
void add(const TensorView& left, const TensorView& right, const TensorView& out, Session& session);

struct Addition {
  Matrix left;
  Matrix right;
  Matrix out;

  SAMEBITS_HD void compute(std::int64_t row, std::int64_t column) const {
    store_float(
        out.row(row), out.dtype, column,
        load_float(left.row(row), left.dtype, column) + load_float(right.row(row), right.dtype, column));
  }
};

void add_on_gpu(const Addition& addition, Stream stream);

}  // namespace samebits::contract
