// The variants of RMSNorm with the FP8 quantizer.
#include "ops/rowwise/norm/kernels/long_row.cuh"
#include "ops/rowwise/norm/op.hpp"

namespace samebits {
namespace norm {
namespace {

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
            launch_quantizing<Schedule>(operands_of(op), QuantizedRows::of(op), BlockColumns, launch.stream);
          },
          [](const RmsNormQuantize& op) {
            return takes<Schedule>(operands_of(op), BlockColumns) &&
                   (!Schedule::kVector || QuantizedRows::of(op).allow_vectors());
          }};
}

constexpr Variant<RmsNormQuantize> kVariants[] = {
    variant<ResidualBlock>("residual_block"),
    only_in(Sets::hopper, variant<ResidualCluster, 1024>("residual_cluster_1024")),
    only_in(Sets::hopper, variant<ResidualCluster, 512>("residual_cluster_512")),
    variant<BlockTwoVecs>("block_two_octets"),
    variant<BlockScalar>("block_scalar"),
};

}  // namespace
}  // namespace norm

std::span<const Variant<RmsNormQuantize>> rms_norm_quantize_kernels() { return norm::kVariants; }

}  // namespace samebits
