// The variants of RMSNorm, and the kernel for short rows.
#include <bit>

#include "ops/rowwise/norm/kernels/long_row.cuh"
#include "ops/rowwise/norm/op.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace norm {
namespace {

constexpr int kShortRowThreads = 256;

// 2^lane_bits lanes share a row, and each thread serves `Rows` rows.
template <int Rows, bool Vector>
__global__ void __launch_bounds__(kShortRowThreads) normalize_short_rows(NormOperands op, int lane_bits) {
  ptx::allow_next_kernel();
  const int lanes = 1 << lane_bits;
  NormFragment<Vector> fragments[Rows];
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
    fragments[i].place(op,
                       (blockIdx.x * Rows + i) * (kShortRowThreads >> lane_bits) + (threadIdx.x >> lane_bits),
                       (threadIdx.x & (lanes - 1)) * kVecSize);
  }
  if (blockIdx.x == 0) fragments[0].prefetch_weight();
  ptx::wait_for_prior_kernels();

  float sums[Rows];
#pragma unroll
  for (int i = 0; i < Rows; ++i) fragments[i].start_loads(op);
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
    sums[i] = fragments[i].add_and_sum(op);
    fragments[i].store_residual(op);
  }
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
    const float inverse = inverse_rms(tree_over_lanes(sums[i], lanes), op.width, op.epsilon);
    fragments[i].store(fragments[i].result(op, inverse), op.out.dtype);
  }
}

template <int Rows, bool Vector>
constexpr Variant<RmsNorm> short_rows(std::string_view name) {
  return {
      name,
      [](const RmsNorm& op, const Launch& launch) {
        const NormOperands operands = operands_of(op);
        const int lane_bits = std::bit_width(static_cast<unsigned>(ceil_div(operands.width, kVecSize) - 1));
        const unsigned blocks = ceil_div(operands.rows, Rows * (kShortRowThreads >> lane_bits));
        launch_kernel<normalize_short_rows<Rows, Vector>>(
            {.blocks = dim3(blocks), .threads = dim3(kShortRowThreads)}, launch.stream, operands, lane_bits);
      },
      [](const RmsNorm& op) {
        return op.x.shape[-1] <= kWarpColumns && (!Vector || takes<Block>(operands_of(op)));
      }};
}

template <class Schedule, int BlockColumns = 0>
constexpr Variant<RmsNorm> long_row(std::string_view name) {
  return {name,
          [](const RmsNorm& op, const Launch& launch) {
            launch_plain<Schedule>(operands_of(op), BlockColumns, launch.stream);
          },
          [](const RmsNorm& op) { return takes<Schedule>(operands_of(op), BlockColumns); }};
}

constexpr Variant<RmsNorm> kVariants[] = {
    short_rows<2, true>("warp"),
    long_row<Block>("block"),
    long_row<BlockTwoVecs>("block_two_octets"),
    long_row<ResidualBlock>("residual_block"),
    only_in(Sets::hopper, long_row<ResidualCluster, 1024>("residual_cluster_1024")),
    only_in(Sets::hopper, long_row<ResidualCluster, 512>("residual_cluster_512")),
    short_rows<1, false>("warp_scalar"),
    long_row<BlockScalar>("block_scalar"),
};

}  // namespace
}  // namespace norm

std::span<const Variant<RmsNorm>> rms_norm_kernels() { return norm::kVariants; }

}  // namespace samebits
