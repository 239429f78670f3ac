// The kernel of SwiGLU: eight values to a thread.
#include "core/matrix.hpp"
#include "ops/rowwise/activation/kernels/activate.cuh"
#include "ops/rowwise/activation/op.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

template <bool Vector>
__global__ void __launch_bounds__(kRowGridThreads)
    swiglu_rows(Matrix gate, Matrix up, Matrix out, Activation activation) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const int width = static_cast<int>(out.columns);
  for_each_item(ceil_div(width, kVecSize), [&](int item) {
    const int column = item * kVecSize;
    const RawVec8 raw_gate = load_raw<Vector>(gate.row(blockIdx.x), gate.dtype, column, width);
    const RawVec8 raw_up = load_raw<Vector>(up.row(blockIdx.x), gate.dtype, column, width);
    const Vec8 result = activate_together(activation, widen(raw_gate, gate.dtype), widen(raw_up, gate.dtype));
    store_vec<Vector>(out.row(blockIdx.x), out.dtype, column, width, result);
  });
}

template <bool Vector>
void launch_swiglu(const SwiGlu& op, const Launch& launch) {
  const Matrix out = as_matrix(op.out);
  launch_kernel<swiglu_rows<Vector>>(row_grid(out.rows, ceil_div(out.columns, kVecSize)), launch.stream,
                                     as_matrix(op.gate), as_matrix(op.up), out, op.activation);
}

bool allows_vectors(const SwiGlu& op) {
  return whole_aligned_vecs(op.out.shape[-1], as_matrix(op.gate), as_matrix(op.up), as_matrix(op.out));
}

}  // namespace

std::span<const Variant<SwiGlu>> swiglu_kernels() {
  static constexpr Variant<SwiGlu> kVariants[] = {
      {"vector", launch_swiglu<true>, allows_vectors},
      {"scalar", launch_swiglu<false>},
  };
  return kVariants;
}

}  // namespace samebits
