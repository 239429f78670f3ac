#include "core/launch.cuh"
#include "ops/moe/kernels/combine.cuh"
#include "ops/moe/kernels/combine_in_lanes.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::moe {
namespace {

__global__ void __launch_bounds__(Warpgroup::kThreads)
    combine_routes(const __grid_constant__ Call call, const __grid_constant__ Packing packing,
                   const __grid_constant__ Matrix fc2, Divisor blocks_per_token) {
  __shared__ Combiner combiner;
  const int token = blocks_per_token.divide(static_cast<int>(blockIdx.x));
  const int first_column =
      (static_cast<int>(blockIdx.x) - token * blocks_per_token.value) * Combiner::kColumns;
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
  combiner.combine(call, packing, Warpgroup{}, token, first_column, [&](const RoutePlace& place, int column) {
    const int width = place.expert >= 0 ? static_cast<int>(call.out.columns) : 0;
    return widen(load_raw<true>(fc2.row(place.row), fc2.dtype, column, width), fc2.dtype);
  });
}

template <DType Routes>
__global__ void __launch_bounds__(LaneCombiner::kThreads)
    combine_routes_in_lanes(const __grid_constant__ Call call, const __grid_constant__ Packing packing,
                            const __grid_constant__ Matrix fc2, const LaneCombiner combiner) {
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
  combiner.combine<Routes == DType::f32 ? 2 : 4>(call, packing, [&](const RoutePlace& place, int column) {
    const RawVec8 raw =
        load_raw<true>(fc2.row(place.row), Routes, column, place.expert >= 0 ? column + 1 : 0);
    return [raw] { return widen(raw, Routes); };
  });
}

}  // namespace

void launch_combine(const Call& call, const Packing& packing, const Matrix& fc2, Stream stream) {
  if (LaneCombiner::takes(call, packing)) {
    const LaneCombiner combiner(call);
    const Grid grid{combiner.blocks(call), LaneCombiner::kThreads};
    if (fc2.dtype == DType::f32)
      return launch_kernel<combine_routes_in_lanes<DType::f32>>(grid, stream, call, packing, fc2, combiner);
    return launch_kernel<combine_routes_in_lanes<DType::bf16>>(grid, stream, call, packing, fc2, combiner);
  }
  const int blocks_per_token = ceil_div(static_cast<int>(call.out.columns), Combiner::kColumns);
  launch_kernel<combine_routes>(
      {static_cast<unsigned>(call.tokens() * blocks_per_token), Warpgroup::kThreads}, stream, call, packing,
      fc2, Divisor::of(blocks_per_token));
}

}  // namespace samebits::moe
