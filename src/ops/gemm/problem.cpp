#include "ops/gemm/problem.hpp"

#include <span>

#include "core/check.hpp"

namespace samebits::gemm {
namespace {

template <class Op>
Problem unscaled_problem(const Op& op) {
  Output out{.matrix = as_matrix(op.out)};
  if (op.bias) {
    out.bias = op.bias->data;
    out.bias_dtype = op.bias->dtype;
  }
  return {.a = as_matrix(op.a), .b = as_matrix(op.b), .out = out, .constant_weights = op.constant_weights};
}

}  // namespace

Problem problem_of(const Fp8Gemm& op) {
  Problem problem = unscaled_problem(op);
  problem.a_scale = as_matrix(op.a_scale);
  problem.b_scale = as_matrix(op.b_scale);
  return problem;
}

Problem problem_of(const DenseGemm& op) { return unscaled_problem(op); }

void check_shapes(Checker& check, const TensorView& a, const TensorView& b, const TensorView& out,
                  const std::optional<TensorView>& bias) {
  check.tensor("a", a).matrix();
  check.tensor("b", b).rank(2).matrix();
  const std::int64_t depth = a.shape[-1];
  check.require(b.shape[1] == depth, "a has K = {}, but b has K = {}", depth, b.shape[1]);
  check.require(depth >= 1 && depth <= kMaxDepth, "K must be from 1 to {}, not {}", kMaxDepth, depth);
  const Argument result = check.tensor("out", out);
  result.dtype(kFloatTypes)
      .shape(with_last(a.shape, b.shape[0]))
      .matrix()
      .apart_from("a", a)
      .apart_from("b", b);
  if (bias) {
    check.tensor("bias", *bias).dtype(kFloatTypes).shape({b.shape[0]}).packed();
    result.apart_from("bias", *bias);
  }
}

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
