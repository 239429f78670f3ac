#include <algorithm>
#include <bit>

#include "core/gpu.hpp"
#include "ops/gemm/fp8/kernels/split.hpp"

namespace samebits::fp8 {

SplitLayout split_layout(const gemm::Problem& problem, int splits) {
  SplitLayout layout{.blocks = problem.k_blocks(),
                     .log2_rows = std::countr_zero(static_cast<unsigned>(kSplitColumns / splits))};
  const int groups = ceil_div(layout.blocks, kSplitGroup);
  layout.own_blocks = ceil_div(groups, splits) * kSplitGroup;
  layout.tokens = static_cast<int>(std::min<std::int64_t>(problem.a.rows, kSplitTokens));
  layout.scale_pitch = round_up(layout.blocks + 4, 8) - 4;
  layout.activation_offset = layout.own_blocks * kWeightKBlockBytes;
  layout.partial_offset =
      layout.activation_offset + layout.own_blocks * round_up(layout.tokens, 8) * gemm::kKBlockBytes;
  layout.scale_offset = layout.partial_offset + groups * (layout.tokens << layout.log2_rows) * 16;
  layout.barrier_offset = layout.scale_offset + (1 + layout.tokens) * layout.scale_pitch * 4;
  layout.bytes = layout.barrier_offset + 24;
  return layout;
}

bool split_fits(const gemm::Problem& problem, int splits) {
  constexpr std::int64_t kMaxRows = 64;  // Beyond a few tiles, reading the weights again for each never pays.
  constexpr std::int64_t kMaxColumns = std::int64_t{65535} * kSplitColumns;
  return problem.a.rows <= kMaxRows && problem.b.rows <= kMaxColumns &&
         split_layout(problem, splits).bytes <= static_cast<int>(kMaxSharedBytes);
}

double split_estimate_us(const gemm::Problem& problem, int splits, int sms) {
  const SplitLayout layout = split_layout(problem, splits);
  const std::int64_t blocks =
      ceil_div(problem.b.rows, kSplitColumns) * ceil_div(problem.a.rows, kSplitTokens) * splits;
  const double share_of_gpu =
      static_cast<double>(blocks) * layout.bytes / (static_cast<double>(sms) * kMaxSharedBytes);
  return 0.8 + 0.036 * layout.own_blocks + 0.024 * layout.tokens + 8.3 * share_of_gpu;
}

}  // namespace samebits::fp8
