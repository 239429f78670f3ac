#include "ops/gemm/problem.hpp"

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

}  // namespace samebits::gemm
