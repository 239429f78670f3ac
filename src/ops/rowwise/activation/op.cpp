// Checks and twin of SwiGLU.
#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/activation/check.hpp"
#include "ops/activation/kernels.hpp"
#include "ops/activation/order.hpp"
#include "ops/rows/rows.hpp"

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

}  // namespace samebits
