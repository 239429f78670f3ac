// The kernels of attention's output gate: eight values to a thread.
#include "core/carve_out.hpp"
#include "core/divisor.hpp"
#include "ops/rowwise/activation/kernels/activate.cuh"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/output_gate/op.hpp"
#include "ops/rowwise/quantize/kernels/quantize.cuh"
#include "ops/rowwise/rows.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

constexpr int kQuantizeThreads = 128;

// Out of line, so that the usual path is one short run of instructions.
__device__ __noinline__ Vec8 sigmoids_apart(Vec8 gate) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) gate[i] = elementary::sigmoid(gate[i]);
  return gate;
}

__device__ __forceinline__ Vec8 sigmoids(Vec8 gate) {
  // The divisors are then from 1 to 2^47. A NaN fails the test.
  bool in_range = true;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) in_range &= gate[i] >= -32.0F;
  if (__builtin_expect(!in_range, 0)) return sigmoids_apart(gate);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    gate[i] = quotient_in_range(1.0F, elementary::detail::logistic_denominator(gate[i]));
  }
  return gate;
}

struct Inputs {
  HeadRows attended;
  HeadRows gate;
  Divisor head_size;

  template <class Op>
  static Inputs of(const Op& op) {
    return {as_head_rows(op.attended), as_head_rows(op.gate),
            Divisor::of(static_cast<int>(op.gate.shape[2]))};
  }

  // `column` counts across the heads.
  [[nodiscard]] __device__ __forceinline__ std::byte* address_in(const HeadRows& rows, int row,
                                                                 int column) const {
    return rows.row(row, head_size.divide(column)) +
           (static_cast<std::size_t>(head_size.remainder(column)) << (rows.dtype == DType::f32 ? 2 : 1));
  }
};

// Zeros if no columns are left.
template <DType Type>
__device__ __forceinline__ Vec8 load_gated(const std::byte* attended, const std::byte* gate,
                                           int columns_left) {
  const RawVec8 raw_gate = load_raw<true>(gate, Type, 0, columns_left);
  const RawVec8 raw_attended = load_raw<true>(attended, Type, 0, columns_left);
  const Vec8 factors = sigmoids(widen(raw_gate, Type));
  Vec8 values = widen(raw_attended, Type);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] *= factors[i];
  return values;
}

template <DType Type>
__global__ void __launch_bounds__(kRowGridThreads) gate_heads(Inputs inputs, HeadRows out, int vecs) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  for_each_item(vecs, [&](int item) {
    const auto own = [&](const HeadRows& rows) {
      return inputs.address_in(rows, blockIdx.x, item * kVecSize);
    };
    store_vec<true>(own(out), out.dtype, 0, kVecSize,
                    load_gated<Type>(own(inputs.attended), own(inputs.gate), kVecSize));
  });
}

// Half a warp shares a group. `groups` is their count in a row.
template <DType Type>
__global__ void __launch_bounds__(kQuantizeThreads)
    gate_heads_and_quantize(Inputs inputs, QuantizedRows quantized, Divisor groups) {
  ptx::allow_next_kernel();
  const int group = blockIdx.x * (kQuantizeThreads / kGroupVecs) + threadIdx.x / kGroupVecs;
  const int row = groups.divide(group);
  const int column = groups.remainder(group) * kFp8Block + threadIdx.x % kGroupVecs * kVecSize;
  const std::byte* attended = ptx::hoisted(inputs.address_in(inputs.attended, row, column));
  const std::byte* gate = ptx::hoisted(inputs.address_in(inputs.gate, row, column));
  GroupLane<kGroupVecs, true> lane;
  lane.place(quantized, row, column);
  ptx::wait_for_prior_kernels();

  const RawVec8 gated[] = {narrowed(load_gated<Type>(attended, gate, lane.columns_left()), Type)};
  lane.quantize(gated, Type);
}

void launch_gate(const OutputGate& op, const Launch& launch) {
  const int vecs = static_cast<int>(op.out.shape[1] * op.out.shape[2] / kVecSize);
  const Grid grid = row_grid(op.out.shape[0], vecs);
  if (op.gate.dtype == DType::bf16) {
    launch_kernel<gate_heads<DType::bf16>>(grid, launch.stream, Inputs::of(op), as_head_rows(op.out), vecs);
  } else {
    launch_kernel<gate_heads<DType::f16>>(grid, launch.stream, Inputs::of(op), as_head_rows(op.out), vecs);
  }
}

void launch_quantizing(const OutputGateQuantize& op, const Launch& launch) {
  const Grid grid{.blocks = dim3(ceil_div(op.scale.elements(), kQuantizeThreads / kGroupVecs)),
                  .threads = dim3(kQuantizeThreads),
                  .shared_bytes = kSharedBytesBesideGemm};
  const Inputs inputs = Inputs::of(op);
  const QuantizedRows quantized = QuantizedRows::of(op);
  const Divisor groups = Divisor::of(static_cast<int>(op.scale.shape[-1]));
  if (op.gate.dtype == DType::bf16) {
    launch_kernel<gate_heads_and_quantize<DType::bf16>>(grid, launch.stream, inputs, quantized, groups);
  } else {
    launch_kernel<gate_heads_and_quantize<DType::f16>>(grid, launch.stream, inputs, quantized, groups);
  }
}

constexpr Variant<OutputGate> kGateVariants[] = {{"vector", launch_gate}};
constexpr Variant<OutputGateQuantize> kQuantizingVariants[] = {{"lanes16", launch_quantizing}};

}  // namespace

std::span<const Variant<OutputGate>> output_gate_kernels() { return kGateVariants; }
std::span<const Variant<OutputGateQuantize>> output_gate_quantize_kernels() { return kQuantizingVariants; }

}  // namespace samebits
