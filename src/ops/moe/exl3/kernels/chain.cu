// The row phases as light kernels of their own, a warpgroup to a block.
#include "core/launch.cuh"
#include "ops/moe/exl3/kernels/layer.hpp"
#include "ops/moe/exl3/kernels/row_phases.cuh"
#include "ops/moe/kernels/combine_in_lanes.cuh"
#include "ops/moe/kernels/few_routes.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::exl3_moe {
namespace {

// The products keep this order too, so whatever starts after FC1 may read the packing at once.
struct AwaitPriorKernels {
  __device__ __forceinline__ void operator()() const {
    ptx::wait_for_prior_kernels();
    ptx::allow_next_kernel();
  }
};

template <bool Packs>
__global__ void __launch_bounds__(Warpgroup::kThreads) input_kernel(const __grid_constant__ Layer layer) {
  const auto item = static_cast<int>(blockIdx.x);
  AwaitPriorKernels{}();
  if constexpr (Packs) {
    __shared__ moe::FewRoutes few;
    few.pack(layer.call, layer.packing, Warpgroup{}, item == 0);
    transform_inputs(layer, few.places, Warpgroup{}, item);
  } else {
    transform_inputs(layer, layer.packing.places, Warpgroup{}, item);
  }
}

template <bool IsSplit>
__global__ void __launch_bounds__(Warpgroup::kThreads)
    activation_kernel(const __grid_constant__ Layer layer) {
  activate_routes<IsSplit>(layer, Warpgroup{}, static_cast<int>(blockIdx.x), AwaitPriorKernels{});
}

template <bool IsSplit>
__global__ void __launch_bounds__(Warpgroup::kThreads) combine_kernel(const __grid_constant__ Layer layer) {
  __shared__ moe::Combiner combiner;
  combine_routes<IsSplit>(layer, combiner, Warpgroup{}, static_cast<int>(blockIdx.x), AwaitPriorKernels{});
}

__global__ void __launch_bounds__(moe::LaneCombiner::kThreads, 7)
    combine_in_lanes_kernel(const __grid_constant__ Layer layer, const moe::LaneCombiner combiner) {
  AwaitPriorKernels{}();
  combiner.combine(layer.call, layer.packing, [&](const RoutePlace& place, unsigned column) {
    const Transform<kDown, false> after_down(layer.experts, place);
    const RawVec8 svh = after_down.load_scales(column);
    const Vec8 totals = load_totals<false>(layer.fc2, place.row, column, 0);
    return [=] { return after_down.of_output(totals, svh, column); };
  });
}

template <auto IfSo, auto IfNot>
void launch_either(bool condition, int items, const Layer& layer, Stream stream) {
  // Asking for any shared memory gives them the products' carve-out, which an SM can change only when idle.
  constexpr std::size_t kSharedBytes = 16;
  const Grid grid{static_cast<unsigned>(items), Warpgroup::kThreads, kSharedBytes};
  condition ? launch_kernel<IfSo>(grid, stream, layer) : launch_kernel<IfNot>(grid, stream, layer);
}

}  // namespace

void launch_combine(const Layer& layer, Stream stream) {
  if (!layer.fc2.split && moe::LaneCombiner::takes(layer.call, layer.packing)) {
    const moe::LaneCombiner combiner(layer.call);
    return launch_kernel<combine_in_lanes_kernel>({combiner.blocks(layer.call), moe::LaneCombiner::kThreads},
                                                  stream, layer, combiner);
  }
  launch_either<combine_kernel<true>, combine_kernel<false>>(layer.fc2.split, combine_items(layer), layer,
                                                             stream);
}

void launch_chain(const Layer& layer, const ProductLauncher& launch_product, const Launch& launch) {
  const bool packs_with_input = !layer.fc1.gathers && layer.call.routes() <= moe::FewRoutes::kMax;
  if (!packs_with_input) moe::launch_packing(layer.call, layer.packing, launch.stream);
  if (!layer.fc1.gathers) {
    launch_either<input_kernel<true>, input_kernel<false>>(
        packs_with_input, RouteRun::items(layer, layer.input_runs), layer, launch.stream);
  }
  launch_product(layer, layer.fc1, launch);
  if (!layer.fc1.activates) {
    launch_either<activation_kernel<true>, activation_kernel<false>>(
        layer.fc1.split, RouteRun::items(layer, layer.activation_runs), layer, launch.stream);
  }
  launch_product(layer, layer.fc2, launch);
  launch_combine(layer, launch.stream);
}

}  // namespace samebits::exl3_moe
