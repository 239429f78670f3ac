// The kernel of SwiGLU with the FP8 quantizer.
#include "core/carve_out.hpp"
#include "core/divisor.hpp"
#include "core/launch.cuh"
#include "ops/rowwise/activation/kernels/activate.cuh"
#include "ops/rowwise/activation/op.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/quantize/kernels/quantize.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

constexpr int kThreads = 128;

struct Operands {
  Matrix gate;
  Matrix up;
  QuantizedRows quantized;
  Divisor groups;  // Of a row.
  Activation activation;
};

// `Lanes` adjacent lanes share a group.
template <DType Type, int Lanes, bool Vector>
__global__ void __launch_bounds__(kThreads) activate_and_quantize(Operands op) {
  using Lane = GroupLane<Lanes, Vector>;
  ptx::allow_next_kernel();
  const int group = blockIdx.x * (kThreads / Lanes) + threadIdx.x / Lanes;
  const int row = op.groups.divide(group);
  const int column = op.groups.remainder(group) * kFp8Block + threadIdx.x % Lanes * kVecSize;
  const std::byte* gate = ptx::hoisted(address_of(op.gate.row(row), Type, column));
  const std::byte* up = ptx::hoisted(address_of(op.up.row(row), Type, column));
  Lane lane;
  lane.place(op.quantized, row, column);
  ptx::wait_for_prior_kernels();

  RawVec8 gates[Lane::kVecs];
  RawVec8 ups[Lane::kVecs];
#pragma unroll
  for (int i = 0; i < Lane::kVecs; ++i) {
    gates[i] = load_raw<Vector>(gate, Type, i * Lane::kStep, lane.columns_left());
    ups[i] = load_raw<Vector>(up, Type, i * Lane::kStep, lane.columns_left());
  }
  RawVec8 results[Lane::kVecs];
#pragma unroll
  for (int i = 0; i < Lane::kVecs; ++i) {
    results[i] = narrowed(activate_together(op.activation, widen(gates[i], Type), widen(ups[i], Type)), Type);
  }
  lane.quantize(results, Type);
}

template <int Lanes, bool Vector>
void launch_groups(const SwiGluQuantize& op, const Launch& launch) {
  const Operands operands{as_matrix(op.gate), as_matrix(op.up), QuantizedRows::of(op),
                          Divisor::of(static_cast<int>(op.scale.shape[-1])), op.activation};
  const Grid grid{.blocks = dim3(ceil_div(op.scale.elements(), kThreads / Lanes)),
                  .threads = dim3(kThreads),
                  .shared_bytes = Lanes == kGroupVecs ? kSharedBytesBesideGemm : 0};
  if (op.gate.dtype == DType::bf16) {
    launch_kernel<activate_and_quantize<DType::bf16, Lanes, Vector>>(grid, launch.stream, operands);
  } else {
    launch_kernel<activate_and_quantize<DType::f16, Lanes, Vector>>(grid, launch.stream, operands);
  }
}

bool allows_vectors(const SwiGluQuantize& op) {
  return whole_aligned_vecs(op.gate.shape[-1], as_matrix(op.gate), as_matrix(op.up)) &&
         QuantizedRows::of(op).allow_vectors();
}

}  // namespace

std::span<const Variant<SwiGluQuantize>> swiglu_quantize_kernels() {
  static constexpr Variant<SwiGluQuantize> kVariants[] = {
      {"lanes16", launch_groups<16, true>, allows_vectors},
      {"lanes8", launch_groups<8, true>, allows_vectors},
      {"scalar", launch_groups<16, false>},
  };
  return kVariants;
}

}  // namespace samebits
