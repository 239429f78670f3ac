// The kernels of RMSNorm with the FP8 quantizer. Half a warp holds a group.
#include "ops/fp8/quantize_group.cuh"
#include "ops/norm/kernels.hpp"
#include "ops/norm/long_row.cuh"
#include "ops/rows/narrowed.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace norm {
namespace {

template <class Schedule>
__global__ void __launch_bounds__(kMaxThreads)
    normalize_and_quantize(NormOperands op, QuantizedRows quantized) {
  __shared__ typename LongRow<Schedule>::Shared shared;
  ptx::allow_next_kernel();
  LongRow<Schedule> row(op, shared);
  GroupLane<kGroupOctets, Schedule::kVector> lane;
  if (Schedule::kResidual) lane.place(quantized, row.row(), row.column(0));
  ptx::wait_for_prior_kernels();

  const float inverse = row.inverse();
#pragma unroll
  for (int i = 0; i < Schedule::kOctets; ++i) {
    if (!Schedule::kResidual) lane.place(quantized, row.row(), row.column(i));
    const Octet result = row.result(i, inverse);
    const auto finish = [&](DType dtype) {
      if (op.out.data != nullptr) row.store(i, result, dtype);
      const RawOctet raw[] = {narrowed(result, dtype)};
      lane.quantize(raw, dtype);
    };
    // One test of the type, and not one in each step.
    __builtin_expect(op.out.dtype == DType::bf16, 1) ? finish(DType::bf16) : finish(DType::f16);
  }
}

HeadRows rows_of(const std::optional<TensorView>& view, DType if_absent = DType::f32) {
  if (!view) return {nullptr, 0, 0, if_absent};
  const Matrix flat = as_matrix(*view);
  return {flat.data, flat.rows > 1 ? flat.row_bytes : 0, 0, flat.dtype};
}

NormOperands operands_of(const RmsNormQuantize& op) {
  return {.x = rows_of(op.x),
          .delta = rows_of(op.delta),
          .weight = rows_of(op.weight),
          .out = rows_of(op.out, op.normed_dtype),
          .rows = static_cast<std::uint32_t>(as_matrix(op.x).rows),
          .heads = 1,
          .width = static_cast<int>(op.x.shape[-1]),
          .epsilon = op.epsilon};
}

template <class Schedule, int BlockColumns = 0>
constexpr Variant<RmsNormQuantize> variant(std::string_view name) {
  return {name,
          [](const RmsNormQuantize& op, const Launch& launch) {
            const NormOperands operands = operands_of(op);
            launch_kernel<normalize_and_quantize<Schedule>>(grid_of<Schedule, BlockColumns>(operands),
                                                            launch.stream, operands, QuantizedRows::of(op));
          },
          [](const RmsNormQuantize& op) {
            return takes<Schedule, BlockColumns>(operands_of(op)) &&
                   (!Schedule::kVector || QuantizedRows::of(op).allow_vectors());
          }};
}

constexpr Variant<RmsNormQuantize> kVariants[] = {
    variant<ResidualBlock>("residual_block"),
    variant<ResidualCluster, 1024>("residual_cluster_1024"),
    variant<ResidualCluster, 512>("residual_cluster_512"),
    variant<BlockTwoOctets>("block_two_octets"),
    variant<BlockScalar>("block_scalar"),
};

}  // namespace
}  // namespace norm

std::span<const Variant<RmsNormQuantize>> rms_norm_quantize_kernels() { return norm::kVariants; }

}  // namespace samebits
