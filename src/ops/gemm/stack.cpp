#include "ops/gemm/stack.hpp"

#include <span>

#include "core/check.hpp"

namespace samebits::gemm {

TensorView member_of(const TensorView& stack, std::int64_t index) {
  const auto inner = [](const Dims& dims) { return Dims(std::span(dims.begin() + 1, dims.end())); };
  TensorView member = stack.slice(0, index, 1);
  member.shape = inner(stack.shape);
  member.strides = inner(stack.strides);
  return member;
}

Stack as_stack(const TensorView& view) {
  const auto element_bytes = static_cast<std::int64_t>(size_of(view.dtype));
  return {as_matrix(member_of(view, 0)), view.shape[0] > 1 ? view.strides[0] * element_bytes : 0};
}

void check_stack(Checker& check, std::string_view name, const TensorView& view, const Dims& shape) {
  check.tensor(name, view).shape(shape);
  const TensorView member = member_of(view, 0);
  check.tensor(name, member).matrix();
}

void check_weight_stack(Checker& check, std::string_view name, const TensorView& view, const Dims& shape) {
  check_stack(check, name, view, shape);
  if (!view.device.is_cuda() || view.elements() == 0) return;
  check.tensor(name, view).aligned(16);
  check.require(shape[0] == 1 || view.strides[0] > 0, "{} must not have a stride of 0 on a GPU", name);
}

}  // namespace samebits::gemm
