#include "core/launch.cuh"
#include "ops/attention/merge.cuh"
#include "ops/sparse/backends.hpp"
#include "ops/sparse/call.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::sparse {
namespace {

// One block for each query, and a thread for each column.
__global__ void __launch_bounds__(256, 3)
    merge_lists(const __grid_constant__ Partials partials, const __grid_constant__ Output output) {
  ptx::allow_next_kernel();
  const int row = static_cast<int>(blockIdx.x) / output.heads;
  const int head = static_cast<int>(blockIdx.x) % output.heads;
  const auto column = static_cast<int>(threadIdx.x);
  ptx::wait_for_prior_kernels();
  const float gate = output.load_gate(row, head, column);
  bool saw_keys = false;
  const auto locate = [&](int segment) {
    return attention::SegmentAt<std::int64_t>{
        reinterpret_cast<const float2*>(partials.weights.at(row, head, segment)),
        partials.weights.segment_stride / 2, partials.values.at(row, head, segment) + column,
        partials.values.segment_stride};
  };
  const attention::ColumnSums total =
      attention::merge_column(partials.segments, column % attention::kWarpSize, locate,
                              [&](float level) { saw_keys |= level != kNoKeys; });
  const bool has_keys = __any_sync(attention::kAllLanes, saw_keys) != 0;
  output.store(row, head, column,
               {has_keys, total.value, attention::normaliser(total.level, total.weight), gate});
}

}  // namespace

void launch_merge(const MergePartials& op, const Launch& launch) {
  const Dims& shape = op.out.shape;
  launch_kernel<merge_lists>({dim3(shape[0] * shape[1]), dim3(shape[2])}, launch.stream, Partials(op.sums),
                             Output(op.out, op.gate));
}

std::span<const Variant<MergePartials>> merge_variants() {
  static constexpr Variant<MergePartials> kVariant{"columns", launch_merge};
  return {&kVariant, 1};
}

}  // namespace samebits::sparse
