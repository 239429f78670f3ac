// The whole layer in one persistent cooperative grid, with the warps, shared memory and ring of
// product_kernel.cuh. The math warps also do the row phases, while the others run ahead: FC2's weights fill
// the ring during the activation. A bar is a wait for all blocks.
//
//   math warps    input | FC1 | activation   FC2 | sum
//   rows' loader        | FC1              | FC2
#include <cooperative_groups.h>
#include <cuda/atomic>

#include "ops/moe/exl3/kernels/product_kernel.cuh"
#include "ops/moe/exl3/kernels/row_phases.cuh"
#include "ops/moe/kernels/few_routes.cuh"

namespace samebits::exl3_moe {
namespace {

constexpr int kWarpgroups = kMathThreads / Warpgroup::kThreads;

// Counts the blocks that have finished a phase. Unlike a grid's own barrier, it holds up only those who ask.
class PhaseEnd {
 public:
  __device__ __forceinline__ PhaseEnd(const Layer& layer, int phase) : count_(layer.finished_blocks[phase]) {}

  // For all math threads.
  __device__ __forceinline__ void arrive() const {
    ptx::sync_numbered<kMathThreads>(kMathBarrier);
    if (threadIdx.x == 0) count_.fetch_add(1, cuda::memory_order_release);
  }
  __device__ __forceinline__ void arrive_and_wait() const {
    arrive();
    if (threadIdx.x == 0) wait();
    ptx::sync_numbered<kMathThreads>(kMathBarrier);
  }
  // For one thread.
  __device__ __forceinline__ void wait() const {
    while (count_.load(cuda::memory_order_acquire) < gridDim.x) {
    }
  }

 private:
  cuda::atomic_ref<unsigned, cuda::thread_scope_device> count_;
};

// A math thread's warpgroup. Its scratch memory lies in the ring, which is idle before FC1 and after FC2.
struct RowWorker {
  int index = static_cast<int>(ptx::computed_once(threadIdx.x) / Warpgroup::kThreads);
  Warpgroup warpgroup{kMathBarrier + 1 + index,
                      static_cast<int>(ptx::computed_once(threadIdx.x) % Warpgroup::kThreads)};

  template <class Scratch>
  __device__ __forceinline__ Scratch& scratch(ProductMemory<kShortRows> memory) const {
    return reinterpret_cast<Scratch*>(memory.input(0))[index];
  }

  [[nodiscard]] __device__ __forceinline__ int first_item() const {
    return static_cast<int>(index * gridDim.x + blockIdx.x);
  }

  template <class Work>
  __device__ __forceinline__ void for_each_item(int items, const Work& work) const {
#pragma unroll 1
    for (int item = first_item(); item < items; item += static_cast<int>(kWarpgroups * gridDim.x)) work(item);
  }
};

__device__ __forceinline__ void prepare_fc1(const Layer& layer, ProductMemory<kShortRows> memory) {
  const RowWorker worker;
  const int items = RouteRun::items(layer, layer.input_runs);
  const RoutePlace* places = layer.packing.places;
  if (layer.call.routes() <= moe::FewRoutes::kMax && worker.first_item() < items) {
    auto& few = worker.scratch<moe::FewRoutes>(memory);
    few.pack(layer.call, layer.packing, worker.warpgroup, worker.first_item() == 0);
    places = few.places;
  }
  worker.for_each_item(items, [&](int item) { transform_inputs(layer, places, worker.warpgroup, item); });
  ptx::order_with_copies();
}

template <exl3::Decoder Kind>
__device__ __forceinline__ void multiply_and_finish(const Layer& layer, const Ring& ring,
                                                    ProductMemory<kShortRows> memory) {
  Multiplier<kShortRows, Kind> multiplier(layer, memory, ring);
#pragma unroll 1
  for (int phase = kFc1Phase;; phase = kFc2Phase) {
    multiplier.multiply();
    PhaseEnd(layer, phase).arrive_and_wait();
    if (phase == kFc2Phase) break;
    const RowWorker worker;
    worker.for_each_item(RouteRun::items(layer, layer.activation_runs),
                         [&](int item) { activate_routes<true>(layer, worker.warpgroup, item, [] {}); });
    ptx::order_with_copies();
    PhaseEnd(layer, kActivationPhase).arrive();
  }
  const RowWorker worker;
  worker.for_each_item(combine_items(layer), [&](int item) {
    combine_routes<true>(layer, worker.scratch<moe::Combiner>(memory), worker.warpgroup, item, [] {});
  });
}

template <exl3::Decoder Kind>
__device__ __forceinline__ void take_role(const Layer& layer, const Ring& ring,
                                          const ProductMemory<kShortRows>& memory) {
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (warp < kMathWarps) return multiply_and_finish<Kind>(layer, ring, memory);
  if (warp == kPlanningWarp) {
    ptx::Stage batch;
    memory.control().queue.write(layer, layer.fc1, batch);
    return memory.control().queue.write(layer, layer.fc2, batch);
  }
  if (!ptx::elect_one()) return;
  if (warp == kWeightsWarp) {
    Loader<kShortRows> loader(memory, ring);
    loader.load_weights();
    loader.load_weights();
  }
  if (warp == kRowsWarp) {
    Loader<kShortRows> loader(memory, ring);
    ptx::order_with_copies();
    loader.load_rows(layer, layer.fc1);
    PhaseEnd(layer, kActivationPhase).wait();
    ptx::order_with_copies();
    loader.load_rows(layer, layer.fc2);
  }
}

template <exl3::Decoder Kind>
__global__ void __launch_bounds__(kProductThreads, 1)
    grid_kernel(const __grid_constant__ Layer layer, const __grid_constant__ Ring ring) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  const ProductMemory<kShortRows> memory{ptx::computed_once(shared_memory)};
  if (threadIdx.x == kMathThreads) memory.control().init(false);
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
  if (blockIdx.x == 0 && threadIdx.x < kCountedPhases) layer.finished_blocks[threadIdx.x] = 0;
  if (threadIdx.x < kMathThreads) prepare_fc1(layer, memory);
  cooperative_groups::this_grid().sync();

  take_role<Kind>(layer, ring, memory);
}

}  // namespace

void launch_grid(const Layer& layer, const Launch& launch) {
  if (layer.call.routes() > moe::FewRoutes::kMax)
    moe::launch_packing(layer.call, layer.packing, launch.stream);

  const Ring ring = ProductMemory<kShortRows>::ring_for(layer.experts);
  const Grid grid{.blocks = static_cast<unsigned>(usable_sms(launch)),
                  .threads = kProductThreads,
                  .shared_bytes = ring.shared_bytes(),
                  .cooperative = true};
  if (layer.experts.codebook.mul1)
    return launch_kernel<grid_kernel<exl3::Decoder::mul1>>(grid, launch.stream, layer, ring);
  launch_kernel<grid_kernel<exl3::Decoder::summing>>(grid, launch.stream, layer, ring);
}

}  // namespace samebits::exl3_moe
