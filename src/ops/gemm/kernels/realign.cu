#include <algorithm>

#include "core/gpu.hpp"
#include "core/launch.cuh"
#include "ops/gemm/problem.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::gemm {
namespace {

constexpr int kThreads = 256;

// Each thread gathers four bytes at a time, and pads a row's last word with zeros.
__global__ void __launch_bounds__(kThreads) realign_rows(Matrix source, Matrix target, int width) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  for (std::int64_t row = blockIdx.x; row < source.rows; row += gridDim.x) {
    const auto* bytes = source.row<const std::uint8_t>(row);
    for (int first = static_cast<int>(threadIdx.x) * 4; first < width; first += kThreads * 4) {
      std::uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) word |= first + i < width ? std::uint32_t{bytes[first + i]} << (8 * i) : 0;
      target.row<std::uint32_t>(row)[first / 4] = word;
    }
  }
}

std::int64_t aligned_row_bytes(const Problem& problem) {
  return round_up(problem.depth_bytes(), kKBlockBytes);
}

std::size_t copy_bytes(const Problem& problem, const Matrix& operand) {
  return operand.rows_aligned(16) ? 0
                                  : round_up(operand.rows * aligned_row_bytes(problem), kAllocationAlignment);
}

}  // namespace

std::size_t realignment_bytes(const Problem& problem) {
  return copy_bytes(problem, problem.a) + copy_bytes(problem, problem.b);
}

Problem realign(Problem problem, const Launch& launch) {
  std::byte* unused = launch.workspace.data();
  problem.constant_weights = problem.constant_weights && problem.b.rows_aligned(16);
  for (Matrix* operand : {&problem.a, &problem.b}) {
    const std::size_t bytes = copy_bytes(problem, *operand);
    if (bytes == 0) continue;
    const Matrix copy{unused, operand->rows, operand->columns, aligned_row_bytes(problem), operand->dtype};
    const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(copy.rows, 32LL * usable_sms(launch)));
    launch_kernel<realign_rows>({blocks, kThreads}, launch.stream, *operand, copy,
                                static_cast<int>(problem.depth_bytes()));
    *operand = copy;
    unused += bytes;
  }
  return problem;
}

}  // namespace samebits::gemm
