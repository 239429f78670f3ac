// The kernel that adjusts logits: a block for each row.
#include "core/launch.cuh"
#include "ops/select/adjust/order.hpp"
#include "ops/select/kernels/across_block.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

__global__ void __launch_bounds__(kLogitRowThreads, 1) adjust_rows(adjust::Call call) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const std::int64_t row = blockIdx.x;
  const adjust::Share share{static_cast<int>(threadIdx.x), kLogitRowThreads};
  if (!call.copy_allowed(row, share)) return;
  __syncthreads();
  call.edit(row, share);
  if (!call.has_min_p(row)) return;
  __syncthreads();
  call.drop_unlikely(row, largest_in_block(call.best_rank(row, share)), share);
}

void launch_adjustment(const AdjustLogits& op, const Launch& launch) {
  launch_kernel<adjust_rows>({.blocks = dim3(op.out.shape[0]), .threads = dim3(kLogitRowThreads)},
                             launch.stream, adjust::Call(op));
}

}  // namespace

std::span<const Variant<AdjustLogits>> adjust_logits_kernels() {
  static constexpr Variant<AdjustLogits> kVariants[] = {{"block", launch_adjustment}};
  return kVariants;
}

}  // namespace samebits
