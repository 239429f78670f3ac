#include "core/matrix.hpp"

#include <optional>

namespace samebits {
namespace {

// The one stride between consecutive rows, if there is one. Axes of size 1 may carry any stride.
std::optional<std::int64_t> row_stride(const TensorView& view) {
  std::int64_t stride = view.shape[-1];
  std::int64_t rows = 1;
  for (int axis = view.rank() - 2; axis >= 0 && view.elements() > 0; --axis) {
    if (view.shape[axis] == 1) continue;
    if (rows == 1) stride = view.strides[axis];
    if (view.strides[axis] != stride * rows || stride < view.shape[-1]) return std::nullopt;
    rows *= view.shape[axis];
  }
  return stride;
}

}  // namespace

bool is_matrix(const TensorView& view) {
  if (view.rank() == 0) return false;
  const bool contiguous = view.elements() == 0 || view.shape[-1] == 1 || view.strides[-1] == 1;
  return contiguous && row_stride(view).has_value();
}

Matrix as_matrix(const TensorView& view) {
  Dims leading = view.shape;
  leading[-1] = 1;
  return {.data = view.as<std::byte>(),
          .rows = leading.product(),
          .columns = view.shape[-1],
          .row_bytes = row_stride(view).value() * static_cast<std::int64_t>(size_of(view.dtype)),
          .dtype = view.dtype};
}

}  // namespace samebits
