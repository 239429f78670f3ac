#include "bench/samples.hpp"

#include <algorithm>
#include <cstring>

#include "core/matrix.hpp"

namespace samebits::bench {

std::vector<std::int64_t> sample_indices(std::int64_t count, std::int64_t wanted) {
  std::vector<std::int64_t> indices(std::min(count, wanted));
  for (std::int64_t i = 1; i < std::ssize(indices); ++i)
    indices[i] = i * (count - 1) / (std::ssize(indices) - 1);
  return indices;
}

Tensor gather_rows(const TensorView& matrix, const std::vector<std::int64_t>& rows) {
  Tensor gathered(matrix.dtype, {std::ssize(rows), matrix.shape[1]});
  for (std::int64_t i = 0; i < std::ssize(rows); ++i)
    copy(matrix.slice(0, rows[i], 1), gathered.view().slice(0, i, 1));
  return gathered;
}

bool same_bytes(const TensorView& left, const TensorView& right) {
  const Matrix one = as_matrix(left);
  const Matrix other = as_matrix(right);
  for (std::int64_t row = 0; row < one.rows; ++row) {
    if (std::memcmp(one.row(row), other.row(row), one.columns * size_of(one.dtype)) != 0) return false;
  }
  return true;
}

}  // namespace samebits::bench
