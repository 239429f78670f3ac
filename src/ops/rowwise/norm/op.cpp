// Checks and twin of RMSNorm.
#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/norm/check.hpp"
#include "ops/norm/kernels.hpp"
#include "ops/norm/order.hpp"

namespace samebits {
namespace {

SAMEBITS_CPU_CLONES void normalize_row(const NormOperands& op, std::int64_t token, std::int64_t head) {
  void* x = op.x.row(token, head);
  if (op.delta.data != nullptr) {
    auto* residual = static_cast<float*>(x);
    const void* delta = op.delta.row(token, head);
    for (int i = 0; i < op.width; ++i) {
      residual[i] = narrow<float>(residual[i] + load_float(delta, op.delta.dtype, i));
    }
  }
  const float inverse = inverse_rms(sum_of_squares(x, op.x.dtype, op.width), op.width, op.epsilon);
  const void* weight = op.weight.row(token, head);
  void* out = op.out.row(token, head);
  for (int i = 0; i < op.width; ++i) {
    store_float(out, op.out.dtype, i,
                normalized(load_float(x, op.x.dtype, i), inverse, load_float(weight, op.weight.dtype, i)));
  }
}

}  // namespace

NormOperands operands_of(const RmsNorm& op) {
  const Matrix weight = as_matrix(op.weight);
  return {.x = as_head_rows(op.x),
          .delta = op.delta ? as_head_rows(*op.delta) : HeadRows{},
          .weight = {weight.data, 0, weight.rows > 1 ? weight.row_bytes : 0, weight.dtype},
          .out = as_head_rows(op.out),
          .rows = static_cast<std::uint32_t>(with_last(op.x.shape, 1).product()),
          .heads = static_cast<std::uint32_t>(op.x.rank() == 3 ? op.x.shape[1] : 1),
          .width = static_cast<int>(op.x.shape[-1]),
          .epsilon = op.epsilon};
}

template <>
struct OpTraits<RmsNorm> {
  static Device check(const RmsNorm& op) {
    Checker check(RmsNorm::kName);
    const Argument x = check_head_rows(check, "x", op.x);
    const std::int64_t width = op.x.shape[-1];
    check_norm_input(check, op.x, op.delta.has_value());
    check_epsilon(check, op.epsilon);
    const bool per_head = op.x.rank() == 3 && op.weight.rank() == 2;
    check.tensor("weight", op.weight)
        .dtype(kFloatTypes)
        .shape(per_head ? Dims{op.x.shape[1], width} : Dims{width})
        .matrix();
    const Argument out =
        check_head_rows(check, "out", op.out).shape(op.x.shape).apart_from("weight", op.weight);
    if (op.delta || !same_view(op.out, op.x)) out.apart_from("x", op.x);
    if (op.delta) {
      check_head_rows(check, "delta", *op.delta).shape(op.x.shape).apart_from("x", op.x);
      x.apart_from("weight", op.weight);
      if (!same_view(op.out, *op.delta)) out.apart_from("delta", *op.delta);
    }
    return check.device();
  }
  static bool is_empty(const RmsNorm& op) { return op.x.elements() == 0; }
  static void twin(const RmsNorm& op) {
    const NormOperands operands = operands_of(op);
    parallel_for(operands.rows, rows_per_piece(operands.width), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) {
        normalize_row(operands, row / operands.heads, row % operands.heads);
      }
    });
  }
  static auto kernels() { return rms_norm_kernels(); }
  static TuningKey key(const RmsNorm& op) {
    return {RmsNorm::kName, leading_rows(op.x), {{{"width", op.x.shape[-1]}, {"delta", op.delta ? 1 : 0}}}};
  }
};

SAMEBITS_DEFINE_OP(RmsNorm);

}  // namespace samebits
