#include "ops/rowwise/rows.hpp"

#include "core/check.hpp"
#include "core/matrix.hpp"

namespace samebits {
namespace {

// Whether each step of axis `outer` passes every row along axis `inner`.
bool nests(const TensorView& view, int outer, int inner) {
  const std::int64_t width = view.shape[2];
  return (view.shape[inner] == 1 || view.strides[inner] >= width) &&
         (view.shape[outer] == 1 ||
          view.strides[outer] >= (view.shape[inner] - 1) * view.strides[inner] + width);
}

}  // namespace

Argument check_head_rows(Checker& check, std::string_view name, const TensorView& view) {
  const Argument argument = check.tensor(name, view).dtype(kFloatTypes);
  if (view.rank() != 3 || view.elements() == 0) return argument.matrix();
  check.require(view.shape[2] <= kMaxExtent && view.elements() / view.shape[2] <= kMaxExtent,
                "{} has shape {}, past the limit of {} rows or columns", name, to_string(view.shape),
                kMaxExtent);
  check.require((view.shape[2] == 1 || view.strides[2] == 1) && (nests(view, 0, 1) || nests(view, 1, 0)),
                "{} must be contiguous rows that do not overlap, but shape {} has strides {}", name,
                to_string(view.shape), to_string(view.strides));
  return argument;
}

HeadRows as_head_rows(const TensorView& view) {
  if (view.rank() != 3) {
    const Matrix flat = as_matrix(view);
    return {flat.data, flat.rows > 1 ? flat.row_bytes : 0, 0, view.dtype};
  }
  const auto step = [&](int axis) {
    return view.shape[axis] > 1 ? view.strides[axis] * static_cast<std::int64_t>(size_of(view.dtype)) : 0;
  };
  return {view.as<std::byte>(), step(0), step(1), view.dtype};
}

bool same_view(const TensorView& left, const TensorView& right) {
  if (left.data != right.data || left.dtype != right.dtype || left.shape != right.shape) return false;
  for (int axis = 0; axis < left.rank(); ++axis) {
    if (left.shape[axis] > 1 && left.strides[axis] != right.strides[axis]) return false;
  }
  return true;
}

}  // namespace samebits
