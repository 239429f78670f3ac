// Checks and twin of RMSNorm with the FP8 quantizer.
#include "core/dispatch.hpp"
#include "ops/fp8/quantize_check.hpp"
#include "ops/norm/check.hpp"
#include "ops/norm/kernels.hpp"

namespace samebits {

// The twin's steps.
extern template Plan run(const RmsNorm&, const Launch&);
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
