// Checks and twins of attention's output gate. See docs/orders/output-gate.md.
#include "ops/rowwise/output_gate/op.hpp"

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "core/parallel.hpp"
#include "numerics/elementary.hpp"
#include "ops/rowwise/quantize/op.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {
namespace {

constexpr std::size_t kHeadAlignment = 16;

// Returns the shape of the heads side by side.
Dims check_inputs(Checker& check, const TensorView& attended, const TensorView& gate) {
  check_head_rows(check, "attended", attended).dtype(kHalfTypes).rank(3);
  const Dims joined{attended.shape[0], attended.shape[1] * attended.shape[2]};
  check.require(attended.shape[2] % 8 == 0, "the head size must be a multiple of 8, not {}",
                attended.shape[2]);
  check.require(joined[1] <= kMaxExtent, "attended has shape {}, past the limit of {} values in a row",
                to_string(attended.shape), kMaxExtent);
  check.tensor("attended", attended).aligned(kHeadAlignment);
  check_head_rows(check, "gate", gate).dtype(attended.dtype).shape(attended.shape).aligned(kHeadAlignment);
  return joined;
}

SAMEBITS_CPU_CLONES void gate_head(const void* attended, const void* gate, DType dtype, void* out,
                                   DType out_dtype, std::int64_t size) {
  for (std::int64_t i = 0; i < size; ++i) {
    store_float(out, out_dtype, i,
                load_float(attended, dtype, i) * elementary::sigmoid(load_float(gate, dtype, i)));
  }
}

}  // namespace

template <>
struct OpTraits<OutputGate> {
  static Device check(const OutputGate& op) {
    Checker check(OutputGate::kName);
    check_inputs(check, op.attended, op.gate);
    const Argument out = check_head_rows(check, "out", op.out)
                             .shape(op.attended.shape)
                             .aligned(kHeadAlignment)
                             .apart_from("gate", op.gate);
    if (!same_view(op.out, op.attended)) out.apart_from("attended", op.attended);
    return check.device();
  }
  static bool is_empty(const OutputGate& op) { return op.out.elements() == 0; }
  static void twin(const OutputGate& op) {
    const HeadRows attended = as_head_rows(op.attended);
    const HeadRows gate = as_head_rows(op.gate);
    const HeadRows out = as_head_rows(op.out);
    const Dims& shape = op.out.shape;
    parallel_for(shape[0], rows_per_piece(shape[1] * shape[2]), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) {
        for (std::int64_t head = 0; head < shape[1]; ++head) {
          gate_head(attended.row(row, head), gate.row(row, head), gate.dtype, out.row(row, head), out.dtype,
                    shape[2]);
        }
      }
    });
  }
  static auto kernels() { return output_gate_kernels(); }
};

SAMEBITS_DEFINE_OP(OutputGate);

extern template Plan run(const Fp8Quantize&, const Launch&);

template <>
struct OpTraits<OutputGateQuantize> {
  static Device check(const OutputGateQuantize& op) {
    OverlapChecker check(OutputGateQuantize::kName);
    check.read("attended", op.attended);
    check.read("gate", op.gate);
    check_quantized(check, op.q, op.scale, check_inputs(check, op.attended, op.gate));
    check.tensor("q", op.q).aligned(8);
    return check.finish();
  }
  static bool is_empty(const OutputGateQuantize& op) { return op.q.elements() == 0; }
  static void twin(const OutputGateQuantize& op) {
    const Tensor gated(op.attended.dtype, op.attended.shape);
    run(OutputGate{op.attended, op.gate, gated});
    run(Fp8Quantize{.x = gated.view().reshape(op.q.shape), .q = op.q, .scale = op.scale, .ue8m0 = op.ue8m0});
  }
  static auto kernels() { return output_gate_quantize_kernels(); }
};

SAMEBITS_DEFINE_OP(OutputGateQuantize);

}  // namespace samebits
