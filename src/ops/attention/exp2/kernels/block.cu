#include "core/launch.cuh"
#include "ops/attention/exp2/op.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) exp2_of_rows(const Matrix x, const Matrix out) {
  ptx::wait_for_prior_kernels();
  for (std::int64_t column = threadIdx.x; column < x.columns; column += kThreads)
    store_exp2(x, out, blockIdx.x, column);
}

void launch_blocks(const HardwareExp2& op, const Launch& launch) {
  launch_kernel<exp2_of_rows>({static_cast<unsigned>(op.x.shape[0]), kThreads}, launch.stream,
                              as_matrix(op.x), as_matrix(op.out));
}

}  // namespace

std::span<const Variant<HardwareExp2>> hardware_exp2_kernels() {
  static constexpr Variant<HardwareExp2> kVariant{"block", launch_blocks};
  return {&kVariant, 1};
}

}  // namespace samebits
