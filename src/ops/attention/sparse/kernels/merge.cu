#include "core/launch.cuh"
#include "ops/attention/kernels/merge.cuh"
#include "ops/attention/sparse/op.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/hoisted.cuh"

namespace samebits::sparse {
namespace {

// One block for each query.
__global__ void __launch_bounds__(attention::kMaxMergeThreads, 4)
    merge_lists(const __grid_constant__ Partials partials, const __grid_constant__ Output output,
                const Divisor heads, bool gate_is_settled) {
  ptx::allow_next_kernel();
  const int row = heads.divide(static_cast<int>(blockIdx.x));
  const int head = heads.remainder(static_cast<int>(blockIdx.x));
  const int column = static_cast<int>(threadIdx.x) * attention::kMergedColumns;
  const auto* gate_words = reinterpret_cast<const std::uint32_t*>(
      address_of(output.gate.at(row, head), output.gate_dtype, column));
  const attention::Segments segments{
      ptx::computed_once_global(reinterpret_cast<const float2*>(partials.weights.at(row, head, 0))),
      partials.weights.segment_stride / 2,
      ptx::computed_once_global(reinterpret_cast<const float2*>(partials.values.at(row, head, 0) + column)),
      partials.values.segment_stride / 2};
  if (!gate_is_settled) ptx::wait_for_prior_kernels();
  RawVec8 raw_gate{};
  if (output.is_gated) raw_gate.words[0] = __ldcg(gate_words);
  if (output.is_gated && output.gate_dtype == DType::f32) raw_gate.words[1] = __ldcg(gate_words + 1);
  const Vec8 gate = widen(raw_gate, output.gate_dtype);
  // Through shared memory, or ptxas would move this past the wait.
  __shared__ volatile float openings[attention::kMergedColumns][attention::kMaxMergeThreads];
  openings[0][threadIdx.x] = output.opening(gate[0]);
  openings[1][threadIdx.x] = output.opening(gate[1]);
  std::byte* out = ptx::hoisted(output.out.at(row, head));
  ptx::wait_for_prior_kernels();
  const attention::MergedSums total = attention::merge_segments(segments, partials.segments);
  const bool has_keys = __any_sync(kAllLanes, total.saw_keys) != 0;
  const float factor = attention::normaliser(total.level, total.weight);
  attention::store_merged(out, output.out_dtype,
                          {Output::opened({has_keys, total.values.x, factor, openings[0][threadIdx.x]}),
                           Output::opened({has_keys, total.values.y, factor, openings[1][threadIdx.x]})});
}

}  // namespace

void launch_merge(const MergePartials& op, bool gate_is_settled, const Launch& launch) {
  const Dims& shape = op.out.shape;
  launch_kernel<merge_lists>({dim3(shape[0] * shape[1]), dim3(shape[2] / attention::kMergedColumns)},
                             launch.stream, Partials(op.sums), Output(op.out, op.gate),
                             Divisor::of(static_cast<int>(shape[1])), gate_is_settled);
}

std::span<const Variant<MergePartials>> merge_variants() {
  static constexpr Variant<MergePartials> kVariant{
      "columns", [](const MergePartials& op, const Launch& launch) { launch_merge(op, false, launch); }};
  return {&kVariant, 1};
}

}  // namespace samebits::sparse
