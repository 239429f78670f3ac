// The kernels of the activation and weight quantizers.
#include "core/launch.cuh"
#include "core/matrix.hpp"
#include "ops/rowwise/quantize/kernels/quantize.cuh"
#include "ops/rowwise/quantize/op.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

constexpr int kGroup = kFp8Block;
constexpr int kGroupThreads = 256;
constexpr int kWeightThreads = 512;

struct Operands : QuantizedRows {
  Matrix x;
};

Operands operands_of(const Fp8Quantize& op) { return {QuantizedRows::of(op), as_matrix(op.x)}; }
Operands operands_of(const Fp8QuantizeWeight& op) { return {QuantizedRows::of(op), as_matrix(op.weight)}; }

template <class Op>
bool allows_vectors(const Op& op) {
  const Operands operands = operands_of(op);
  return whole_aligned_vecs(operands.x.columns, operands.x) && operands.allow_vectors();
}

// `Lanes` adjacent lanes share a group.
template <DType Type, int Lanes, bool Vector>
__global__ void __launch_bounds__(kGroupThreads) quantize_groups(Operands op) {
  using Lane = GroupLane<Lanes, Vector>;
  const unsigned index = blockIdx.x * (kGroupThreads / Lanes) + threadIdx.x / Lanes;
  const unsigned row = index / static_cast<unsigned>(op.scale.columns);
  const unsigned group = index % static_cast<unsigned>(op.scale.columns);
  const unsigned column = group * kGroup + threadIdx.x % Lanes * kVecSize;
  const std::byte* x = ptx::hoisted(address_of(op.x.row(row), Type, column));
  Lane lane;
  lane.place(op, row, column);
  ptx::wait_for_prior_kernels();
  // Any sooner, and waiting kernels would fill the GPU, leaving the next one only a few crowded SMs.
  ptx::allow_next_kernel();

  RawVec8 raw[Lane::kVecs];
#pragma unroll
  for (int i = 0; i < Lane::kVecs; ++i)
    raw[i] = load_raw<Vector>(x, Type, i * Lane::kStep, lane.columns_left());
  lane.quantize(raw, Type);
}

template <int Lanes, bool Vector>
void launch_groups(const Fp8Quantize& op, const Launch& launch) {
  const Grid grid{.blocks = dim3(ceil_div(op.scale.elements(), kGroupThreads / Lanes)),
                  .threads = dim3(kGroupThreads)};
  const Operands operands = operands_of(op);
  if (op.x.dtype == DType::bf16) {
    launch_kernel<quantize_groups<DType::bf16, Lanes, Vector>>(grid, launch.stream, operands);
  } else if (op.x.dtype == DType::f16) {
    launch_kernel<quantize_groups<DType::f16, Lanes, Vector>>(grid, launch.stream, operands);
  } else {
    launch_kernel<quantize_groups<DType::f32, Lanes, Vector>>(grid, launch.stream, operands);
  }
}

// A block of threads holds one block of weights in its registers.
template <bool Vector>
__global__ void __launch_bounds__(kWeightThreads) quantize_blocks(Operands op) {
  constexpr int kRowsAtOnce = kWeightThreads / kGroupVecs;
  constexpr int kVecs = kGroup / kRowsAtOnce;
  constexpr int kWarps = kWeightThreads / kWarpLanes;
  __shared__ std::uint32_t warp_largest[kWarps];
  ptx::allow_next_kernel();
  const unsigned block_row = blockIdx.x / static_cast<unsigned>(op.scale.columns);
  const unsigned block_column = blockIdx.x % static_cast<unsigned>(op.scale.columns);
  const int column = block_column * kGroup + threadIdx.x % kGroupVecs * kVecSize;
  const auto row = [&](int vec) { return block_row * kGroup + vec * kRowsAtOnce + threadIdx.x / kGroupVecs; };
  const auto width = [&](int vec) { return row(vec) < op.x.rows ? static_cast<int>(op.x.columns) : 0; };
  ptx::wait_for_prior_kernels();

  RawVec8 raw[kVecs];
#pragma unroll
  for (int i = 0; i < kVecs; ++i) raw[i] = load_raw<Vector>(op.x.row(row(i)), op.x.dtype, column, width(i));
  const std::uint32_t in_warp = __reduce_max_sync(kAllLanes, largest_magnitude(raw, op.x.dtype));
  if (threadIdx.x % kWarpLanes == 0) warp_largest[threadIdx.x / kWarpLanes] = in_warp;
  __syncthreads();
  const float scale = fp8_scale(__reduce_max_sync(kAllLanes, warp_largest[threadIdx.x % kWarps]), op.ue8m0);
  const float reciprocal = 1.0F / scale;
  if (threadIdx.x == 0) op.scale.row<float>(block_row)[block_column] = scale;
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    store_quantized<Vector>(op.q.row<E4m3>(row(i)), column, width(i), widen(raw[i], op.x.dtype), scale,
                            reciprocal);
  }
}

template <bool Vector>
void launch_blocks(const Fp8QuantizeWeight& op, const Launch& launch) {
  launch_kernel<quantize_blocks<Vector>>(
      {.blocks = dim3(op.scale.elements()), .threads = dim3(kWeightThreads)}, launch.stream, operands_of(op));
}

}  // namespace

std::span<const Variant<Fp8Quantize>> fp8_quantize_kernels() {
  static constexpr Variant<Fp8Quantize> kVariants[] = {
      {"lanes8", launch_groups<8, true>, allows_vectors},
      {"lanes4", launch_groups<4, true>, allows_vectors},
      {"scalar", launch_groups<16, false>},
  };
  return kVariants;
}

std::span<const Variant<Fp8QuantizeWeight>> fp8_quantize_weight_kernels() {
  static constexpr Variant<Fp8QuantizeWeight> kVariants[] = {
      {"vector", launch_blocks<true>, allows_vectors},
      {"scalar", launch_blocks<false>},
  };
  return kVariants;
}

}  // namespace samebits
