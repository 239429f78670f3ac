// The second launch of the staged variants. Block (x, y, z) takes a few slabs of value head y through all of
// request z:
//
//   the last warp copies chunks --> stages --> each other warp takes one slab
//
// Shared memory: [stages] [their barriers].
// Barriers: a stage is `full` once the last warp's copies have landed, and `empty` after every other thread.
#pragma once

#include <algorithm>

#include "core/gpu.hpp"
#include "core/launch.cuh"
#include "ops/deltanet/kernels/slab.cuh"
#include "ops/deltanet/kernels/staging.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/registers.cuh"
#include "ptx/stage_ring.cuh"

namespace samebits::deltanet {

template <int Slabs, Form F, bool Wgmma>
struct RecurringMemory {
  struct Values {
    SlabValues<F> slabs[Slabs];
  };
  struct Stage {
    Keys<F> keys;
    Mixers<F> mixers;
    Values values;
  };
  // wgmma takes a chunk in a fraction of DRAM's latency.
  static constexpr int kStages = std::min<int>(Wgmma ? 8 : 5, kPortableSharedBytes / sizeof(Stage));

  Stage stages[kStages];
  ptx::StageBarriers barriers[kStages];
};

template <int Slabs, Form F, bool Wgmma>
__global__ void __launch_bounds__((Slabs + 1) * kWarpLanes)
    recur_staged(const __grid_constant__ NetCall call, const Staging<F> staging) {
  using Memory = RecurringMemory<Slabs, F, Wgmma>;
  extern __shared__ __align__(128) std::byte shared_memory[];
  auto& memory = *reinterpret_cast<Memory*>(ptx::computed_once(shared_memory));
  ptx::allow_next_kernel();
  if (threadIdx.x < Memory::kStages) {
    memory.barriers[threadIdx.x].full.init(Wgmma ? 1 : kWarpLanes);
    memory.barriers[threadIdx.x].empty.init(Slabs * kWarpLanes);
    ptx::publish_barriers();
  }
  __syncthreads();
  const auto head = static_cast<int>(blockIdx.y);
  const int first_slab = static_cast<int>(blockIdx.x) * Slabs;
  // The shuffle tells the compiler that this is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpLanes), 0);
  ptx::wait_for_prior_kernels();
  const Request request = call.requests.at(static_cast<int>(blockIdx.z));
  if (!request.is_live()) return;

  ptx::Stage at;
  if (warp == Slabs) {
    if constexpr (Wgmma) {
      if (!ptx::elect_one()) return;
    }
    int chunk = staging.first_chunk(static_cast<int>(blockIdx.z), request.first_row);
#pragma unroll 1
    for (int start = request.stored_before; start < request.end();
         start += kChunk, ++chunk, at.advance(Memory::kStages)) {
      auto& stage = memory.stages[at.index];
      ptx::Barrier& full = memory.barriers[at.index].full;
      const auto fetch = [&](auto& target, const auto& source) {
        if constexpr (Wgmma) {
          ptx::load_bytes(&target, &source, sizeof(target), full);
        } else {
          for_each_piece<kWarpLanes>(target, source, [](uint4* to, const uint4* from) {
            ptx::copy_16_async(to, from, sizeof(uint4));
          });
        }
      };
      const std::int64_t index = staging.index(head, chunk);
      memory.barriers[at.index].empty.wait(at.lap ^ 1);
      fetch(stage.keys, staging.keys[staging.index(call.query_of(head), chunk)]);
      fetch(stage.mixers, staging.mixers[index]);
      fetch(stage.values,
            *reinterpret_cast<const typename Memory::Values*>(staging.values + index * kSlabs + first_slab));
      if constexpr (Wgmma) {
        full.arrive_expecting(sizeof(stage));
      } else {
        full.arrive_after_copies();
      }
    }
    return ptx::wait_for_all_copies();
  }

  Slab<F, Wgmma> slab(call, request, head, first_slab + warp);
  int held = -1;
  bool is_ready = false;
  int start = request.stored_before;
  // The matrix is stored between two runs of the loop, where its code is not in the way.
#pragma unroll 1
  for (int end = request.stored_after; start < request.end(); end = request.end()) {
#pragma unroll 1
    for (; start < end; start += kChunk) {
      const auto& stage = memory.stages[at.index];
      if (__builtin_expect(!is_ready, 0)) memory.barriers[at.index].full.wait(at.lap);
      slab.multiply(start, stage.keys, stage.mixers);
      // An arrival can overtake an ldmatrix, so a stage is kept until the next one's turn.
      if (held >= 0) memory.barriers[held].empty.arrive();
      held = at.index;
      at.advance(Memory::kStages);
      is_ready = memory.barriers[at.index].full.has_ended(at.lap);
      slab.finish(start, stage.keys, stage.mixers, stage.values.slabs[warp]);
    }
    if (start == request.stored_after && start > request.stored_before) slab.store();
  }
}

// Both launches.
template <int Slabs, Form F, bool Wgmma>
void stage_and_recur(const NetCall& call, std::byte* workspace, Stream stream) {
  using Memory = RecurringMemory<Slabs, F, Wgmma>;
  static_assert(sizeof(Memory) <= kPortableSharedBytes, "every GPU must have room for the stages");
  launch_staging(call, workspace, stream);
  WorkspaceCursor cursor(workspace);
  const dim3 blocks(kSlabs / Slabs, call.value_heads(), call.requests.count);
  // Blocks that start early crowd onto the first SMs to come free, unless each takes over half of one.
  const Device gpu = current_gpu();
  const bool spreads =
      !is_portable(gpu) && std::int64_t{blocks.x} * blocks.y * blocks.z <= gpu_info(gpu.index).sm_count;
  launch_kernel<recur_staged<Slabs, F, Wgmma>>(
      {blocks, (Slabs + 1) * kWarpLanes, spreads ? kMaxSharedBytes / 2 + 1024 : sizeof(Memory)}, stream, call,
      Staging<F>(call, cursor));
}

}  // namespace samebits::deltanet
