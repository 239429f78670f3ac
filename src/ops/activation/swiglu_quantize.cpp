// Checks and twin of SwiGLU with the FP8 quantizer.
#include "core/dispatch.hpp"
#include "ops/activation/check.hpp"
#include "ops/activation/kernels.hpp"
#include "ops/fp8/quantize_check.hpp"

namespace samebits {

// The twin's steps.
extern template Plan run(const SwiGlu&, const Launch&);
extern template Plan run(const Fp8Quantize&, const Launch&);

template <>
struct OpTraits<SwiGluQuantize> {
  static Device check(const SwiGluQuantize& op) {
    OverlapChecker check(SwiGluQuantize::kName);
    check.read("gate", op.gate).dtype(kHalfTypes).matrix();
    check.read("up", op.up).dtype(op.gate.dtype).shape(op.gate.shape).matrix();
    check_quantized(check, op.q, op.scale, op.gate.shape);
    check_activation(check, op.activation);
    return check.finish();
  }
  static bool is_empty(const SwiGluQuantize& op) { return op.gate.elements() == 0; }
  static void twin(const SwiGluQuantize& op) {
    const Tensor activated(op.gate.dtype, op.gate.shape);
    run(SwiGlu{.gate = op.gate, .up = op.up, .out = activated, .activation = op.activation});
    run(Fp8Quantize{.x = activated, .q = op.q, .scale = op.scale, .ue8m0 = op.ue8m0});
  }
  static auto kernels() { return swiglu_quantize_kernels(); }
  static TuningKey key(const SwiGluQuantize& op) {
    return {SwiGluQuantize::kName, leading_rows(op.gate), {{{"width", op.gate.shape[-1]}}}};
  }
};

SAMEBITS_DEFINE_OP(SwiGluQuantize);

}  // namespace samebits
