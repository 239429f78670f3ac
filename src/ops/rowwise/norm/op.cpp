// Checks and twins of RMSNorm, alone and with the FP8 quantizer.
#include "ops/rowwise/norm/op.hpp"

#include <cmath>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/overlap_checker.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/rowwise/norm/order.hpp"
#include "ops/rowwise/quantize/op.hpp"

namespace samebits {
namespace {

void check_norm_input(const Checker& check, const TensorView& x, bool has_delta) {
  check.require(x.shape[-1] <= kMaxNormWidth, "x has rows of {}, past the limit of {}", x.shape[-1],
                kMaxNormWidth);
  check.require(!has_delta || x.dtype == DType::f32, "x must be f32 to take a delta, not {}",
                to_string(x.dtype));
}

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

void check_epsilon(const Checker& check, float epsilon) {
  check.require(std::isfinite(epsilon) && epsilon >= 0, "epsilon must be finite and not negative, not {}",
                epsilon);
}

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

// The twin's last step.
extern template Plan run(const Fp8Quantize&, const Launch&);

template <>
struct OpTraits<RmsNormQuantize> {
  static Device check(const RmsNormQuantize& op) {
    OverlapChecker check(RmsNormQuantize::kName);
    (op.delta ? check.written("x", op.x) : check.read("x", op.x)).dtype(kFloatTypes).matrix();
    check_norm_input(check, op.x, op.delta.has_value());
    check_epsilon(check, op.epsilon);
    check.read("weight", op.weight).dtype(kFloatTypes).shape({op.x.shape[-1]}).matrix();
    if (op.delta) check.read("delta", *op.delta).dtype(kFloatTypes).shape(op.x.shape).matrix();
    check.require(op.normed_dtype == DType::bf16 || op.normed_dtype == DType::f16,
                  "normed_dtype must be bf16 or f16, not {}", to_string(op.normed_dtype));
    if (op.out) check.written("out", *op.out).dtype(op.normed_dtype).shape(op.x.shape).matrix();
    check_quantized(check, op.q, op.scale, op.x.shape);
    return check.finish();
  }
  static bool is_empty(const RmsNormQuantize& op) { return op.x.elements() == 0; }
  static void twin(const RmsNormQuantize& op) {
    const Tensor scratch = op.out ? Tensor() : Tensor(op.normed_dtype, op.x.shape);
    const TensorView normed = op.out.value_or(scratch.view());
    run(RmsNorm{.x = op.x, .weight = op.weight, .out = normed, .delta = op.delta, .epsilon = op.epsilon});
    run(Fp8Quantize{.x = normed, .q = op.q, .scale = op.scale, .ue8m0 = op.ue8m0});
  }
  static auto kernels() { return rms_norm_quantize_kernels(); }
  static TuningKey key(const RmsNormQuantize& op) {
    return {RmsNormQuantize::kName, leading_rows(op.x), {{{"width", op.x.shape[-1]}}}};
  }
};

SAMEBITS_DEFINE_OP(RmsNormQuantize);

}  // namespace samebits
