// The kernels of the activation and weight quantizers.
#include "core/launch.cuh"
#include "core/matrix.hpp"
#include "ops/fp8/quantize_kernels.hpp"
#include "ops/fp8/quantize_octet.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

constexpr int kGroup = kFp8Block;
constexpr int kGroupOctets = kGroup / kOctet;
constexpr int kGroupThreads = 256;
constexpr int kWeightThreads = 512;

struct Operands {
  Matrix x;
  Matrix q;
  Matrix scale;
  bool ue8m0;

  [[nodiscard]] bool allow_vectors() const {
    return whole_aligned_octets(x.columns, x) && q.rows_aligned(sizeof(uint2));
  }
};

Operands operands_of(const Fp8Quantize& op) {
  return {as_matrix(op.x), as_matrix(op.q), as_matrix(op.scale), op.ue8m0};
}

Operands operands_of(const Fp8QuantizeWeight& op) {
  return {as_matrix(op.weight), as_matrix(op.q), as_matrix(op.scale), op.ue8m0};
}

template <class Op>
bool allows_vectors(const Op& op) {
  return operands_of(op).allow_vectors();
}

// `Lanes` adjacent lanes share a group, and take its octets in turn, so that every access covers whole
// sectors.
template <DType Type, int Lanes, bool Vector>
__global__ void __launch_bounds__(kGroupThreads) quantize_groups(Operands op) {
  constexpr int kOctets = kGroupOctets / Lanes;
  const unsigned lane = threadIdx.x % Lanes;
  const unsigned index = blockIdx.x * (kGroupThreads / Lanes) + threadIdx.x / Lanes;
  const unsigned row = index / static_cast<unsigned>(op.scale.columns);
  const unsigned group = index % static_cast<unsigned>(op.scale.columns);
  const int width = row < op.x.rows ? static_cast<int>(op.x.columns) : 0;
  const auto column = [&](int octet) {
    return static_cast<int>(group * kGroup + (octet * Lanes + lane) * kOctet);
  };
  const std::byte* x = op.x.row(row);
  ptx::wait_for_prior_kernels();
  // Any sooner, and waiting kernels would fill the GPU, leaving the next one only a few crowded SMs.
  ptx::allow_next_kernel();

  RawOctet raw[kOctets];
#pragma unroll
  for (int i = 0; i < kOctets; ++i) raw[i] = load_raw<Vector>(x, Type, column(i), width);
  std::uint32_t largest = largest_magnitude(raw, Type);
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2)
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, step));
  const float scale = fp8_scale(largest, op.ue8m0);
  const float reciprocal = 1.0F / scale;
  if (lane == 0 && width > 0) op.scale.row<float>(row)[group] = scale;
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    store_quantized<Vector>(op.q.row<E4m3>(row), column(i), width, widen(raw[i], Type), scale, reciprocal);
  }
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
  constexpr int kRowsAtOnce = kWeightThreads / kGroupOctets;
  constexpr int kOctets = kGroup / kRowsAtOnce;
  constexpr int kWarps = kWeightThreads / kWarpLanes;
  __shared__ std::uint32_t warp_largest[kWarps];
  ptx::allow_next_kernel();
  const unsigned block_row = blockIdx.x / static_cast<unsigned>(op.scale.columns);
  const unsigned block_column = blockIdx.x % static_cast<unsigned>(op.scale.columns);
  const int column = block_column * kGroup + threadIdx.x % kGroupOctets * kOctet;
  const auto row = [&](int octet) {
    return block_row * kGroup + octet * kRowsAtOnce + threadIdx.x / kGroupOctets;
  };
  const auto width = [&](int octet) { return row(octet) < op.x.rows ? static_cast<int>(op.x.columns) : 0; };
  ptx::wait_for_prior_kernels();

  RawOctet raw[kOctets];
#pragma unroll
  for (int i = 0; i < kOctets; ++i) raw[i] = load_raw<Vector>(op.x.row(row(i)), op.x.dtype, column, width(i));
  const std::uint32_t in_warp = __reduce_max_sync(kAllLanes, largest_magnitude(raw, op.x.dtype));
  if (threadIdx.x % kWarpLanes == 0) warp_largest[threadIdx.x / kWarpLanes] = in_warp;
  __syncthreads();
  const float scale = fp8_scale(__reduce_max_sync(kAllLanes, warp_largest[threadIdx.x % kWarps]), op.ue8m0);
  const float reciprocal = 1.0F / scale;
  if (threadIdx.x == 0) op.scale.row<float>(block_row)[block_column] = scale;
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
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
