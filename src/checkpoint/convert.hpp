#pragma once

#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// A packed copy of a vector or matrix on the CPU, rounded to `dtype`. Both types are f32, bf16 or f16.
inline Tensor rounded_copy(const TensorView& source, DType dtype) {
  Tensor result(dtype, source.shape);
  const Matrix from = as_matrix(source);
  const Matrix to = as_matrix(result);
  parallel_for(from.rows, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) {
      for (std::int64_t i = 0; i < from.columns; ++i) {
        store_float(to.row(row), dtype, i, load_float(from.row(row), from.dtype, i));
      }
    }
  });
  return result;
}

}  // namespace samebits
