// Checks and twins of SwiGLU, alone and with the FP8 quantizer.
#include "ops/rowwise/activation/op.hpp"

#include <cmath>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/overlap_checker.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/rowwise/activation/order.hpp"
#include "ops/rowwise/quantize/op.hpp"
#include "ops/rowwise/rows.hpp"
#include "samebits/activation.hpp"

namespace samebits {
namespace {

SAMEBITS_CPU_CLONES void swiglu_row(Activation activation, const Matrix& gate, const Matrix& up,
                                    const Matrix& out, std::int64_t row) {
  for (std::int64_t i = 0; i < out.columns; ++i) {
    store_float(
        out.row(row), out.dtype, i,
        activate(activation, load_float(gate.row(row), gate.dtype, i), load_float(up.row(row), up.dtype, i)));
  }
}

}  // namespace

void check_activation(const Checker& check, const Activation& activation) {
  check.require(activation.kind <= Activation::Kind::limited_swiglu, "there is no activation {}",
                static_cast<int>(activation.kind));
  check.require(std::isfinite(activation.alpha) && activation.limit > 0,
                "the activation's alpha must be finite and its limit positive, not {} and {}",
                activation.alpha, activation.limit);
}

template <>
struct OpTraits<SwiGlu> {
  static Device check(const SwiGlu& op) {
    Checker check(SwiGlu::kName);
    check.tensor("gate", op.gate).dtype(kFloatTypes).matrix();
    check.tensor("up", op.up).dtype(op.gate.dtype).shape(op.gate.shape).matrix();
    const Argument out = check.tensor("out", op.out).dtype(kFloatTypes).shape(op.gate.shape).matrix();
    if (!same_view(op.out, op.gate)) out.apart_from("gate", op.gate);
    if (!same_view(op.out, op.up)) out.apart_from("up", op.up);
    check_activation(check, op.activation);
    return check.device();
  }
  static bool is_empty(const SwiGlu& op) { return op.out.elements() == 0; }
  static void twin(const SwiGlu& op) {
    const Matrix gate = as_matrix(op.gate);
    const Matrix up = as_matrix(op.up);
    const Matrix out = as_matrix(op.out);
    parallel_for(out.rows, rows_per_piece(out.columns), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) swiglu_row(op.activation, gate, up, out, row);
    });
  }
  static auto kernels() { return swiglu_kernels(); }
};

SAMEBITS_DEFINE_OP(SwiGlu);

// The twin's last step.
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
