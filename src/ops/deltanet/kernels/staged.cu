// The delta rule for long requests, in two launches. In the first, block (x, y) makes all that chunk x gives
// key head y and its value heads. In the second, block (x, y, z) takes a few slabs of value head y through
// all of request z:
//
//   the last warp copies chunks --> stages --> each other warp takes one slab
//
// Shared memory: a StagingMemory; and in the second launch [stages] [their barriers].
// Barriers: a stage is `full` once the last warp's copies have landed, and `empty` after every other thread.
#include "core/launch.cuh"
#include "core/workspace.hpp"
#include "ops/deltanet/kernels/slab.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/stage_ring.cuh"

namespace samebits::deltanet {
namespace {

constexpr int kStagingWarps = 4;
constexpr int kStagingThreads = kStagingWarps * kWarpLanes;
constexpr int kStages = 5;

// By head, and then by chunk.
template <bool ByChannel>
struct Staging {
  Staging(const NetCall& call, WorkspaceCursor& memory)
      : spare_chunks(ceil_div(call.requests.max_drafts + 2 * (kChunk - 1), kChunk)),
        chunks(call.requests.rows / kChunk + call.requests.count * spare_chunks),
        keys(memory.take<Keys<ByChannel>>(std::int64_t{call.key_heads} * chunks)),
        mixers(memory.take<Mixers>(std::int64_t{call.value_heads()} * chunks)),
        values(memory.take<SlabValues>(std::int64_t{call.value_heads()} * chunks * kSlabs)) {}

  // A request's chunks start with that of stored_before.
  [[nodiscard]] __device__ __forceinline__ int first_chunk(int request, int first_row) const {
    return first_row / kChunk + request * spare_chunks;
  }
  [[nodiscard]] __device__ __forceinline__ std::int64_t index(int head, int chunk) const {
    return std::int64_t{head} * chunks + chunk;
  }

  int spare_chunks;  // For each request: its replayed drafts, and a part of a chunk at either end.
  int chunks;
  Keys<ByChannel>* keys;
  Mixers* mixers;
  SlabValues* values;
};

template <bool ByChannel>
struct StagingMemory {
  static constexpr int kHeads = ByChannel ? 1 : kStagingWarps;  // At once.

  Keys<ByChannel> keys;
  Mixers mixers[kHeads];
  Gates gates[kHeads];
  ChannelScratch<ByChannel> scratch;
};

template <int Threads, class T, class Copy>
__device__ __forceinline__ void for_each_piece(T& target, const T& source, const Copy& copy) {
  constexpr int kPieces = sizeof(T) / sizeof(uint4);
  const unsigned own = threadIdx.x % Threads;
#pragma unroll
  for (int first = 0; first < kPieces; first += Threads) {
    if (first + own < kPieces)
      copy(reinterpret_cast<uint4*>(&target) + own + first,
           reinterpret_cast<const uint4*>(&source) + own + first);
  }
}

template <bool ByChannel>
__global__ void __launch_bounds__(kStagingThreads, 4)
    stage_chunks(const __grid_constant__ NetCall call, const Staging<ByChannel> staging) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<StagingMemory<ByChannel>*>(shared);
  ptx::allow_next_kernel();
  const auto chunk = static_cast<int>(blockIdx.x);
  const auto key_head = static_cast<int>(blockIdx.y);
  const int first_head = key_head * call.group.value;
  const auto thread = static_cast<int>(threadIdx.x);
  const int warp = __shfl_sync(kAllLanes, thread / kWarpLanes, 0);
  ptx::wait_for_prior_kernels();

  const int index = last_started(call.requests.count, chunk,
                                 [&](int i) { return staging.first_chunk(i, call.requests.qo_indptr[i]); });
  const Request request = call.requests.at(index);
  const int skipped = chunk - staging.first_chunk(index, request.first_row);
  if (!request.is_live() || skipped < 0) return;
  if (request.stored_before / kChunk + skipped >= ceil_div(request.end(), kChunk)) return;
  // Tokens that the request lacks get values that nothing uses.
  const ChunkTokens tokens{request.stored_before + skipped * kChunk, 0, kChunk};

  if constexpr (ByChannel)
    make_channel_decays(call, request, tokens, first_head, thread, kStagingThreads, memory.keys,
                        memory.scratch);
  const ValueTargets values{first_head, call.group.value, 0,
                            staging.values + staging.index(first_head, chunk) * kSlabs,
                            std::int64_t{staging.chunks} * kSlabs};
  convolve_chunk<4, kSlabs>(call, request, tokens, values, thread, kStagingThreads, memory.keys,
                            memory.scratch, [] {
                              if (ByChannel) ptx::meet_numbered(1, kStagingThreads);
                            });
  __syncthreads();

  const auto store = [](uint4* target, const uint4* source) { *target = *source; };
  for_each_piece<kStagingThreads>(staging.keys[staging.index(key_head, chunk)], memory.keys, store);
  // Blocks start at different warps, which lie on different schedulers.
  const int own = (warp + chunk) % kStagingWarps;
#pragma unroll 1
  for (int head = first_head + own; head < first_head + call.group.value; head += kStagingWarps) {
    Mixers& mixers = memory.mixers[own];
    make_gates<ByChannel>(call, request, tokens.start, head, memory.gates[own], mixers);
#pragma unroll
    for (const bool solves : {false, true})
      make_mixer(solves, memory.keys, memory.scratch, memory.gates[own], mixers);
    __syncwarp();
    for_each_piece<kWarpLanes>(staging.mixers[staging.index(head, chunk)], mixers, store);
    __syncwarp();
  }
}

template <int Slabs, bool ByChannel>
struct RecurringMemory {
  struct Values {
    SlabValues slabs[Slabs];
  };
  struct Stage {
    Keys<ByChannel> keys;
    Mixers mixers;
    Values values;
  };

  Stage stages[kStages];
  ptx::StageBarriers barriers[kStages];
};

template <int Slabs, bool ByChannel>
__global__ void __launch_bounds__((Slabs + 1) * kWarpLanes)
    recur_staged(const __grid_constant__ NetCall call, const Staging<ByChannel> staging) {
  using Memory = RecurringMemory<Slabs, ByChannel>;
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Memory*>(shared);
  ptx::allow_next_kernel();
  if (threadIdx.x < kStages) {
    memory.barriers[threadIdx.x].full.init(kWarpLanes);
    memory.barriers[threadIdx.x].empty.init(Slabs * kWarpLanes);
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
    const auto fetch = [](auto& target, const auto& source) {
      for_each_piece<kWarpLanes>(
          target, source, [](uint4* to, const uint4* from) { ptx::copy_16_async(to, from, sizeof(uint4)); });
    };
    int chunk = staging.first_chunk(static_cast<int>(blockIdx.z), request.first_row);
#pragma unroll 1
    for (int start = request.stored_before; start < request.end();
         start += kChunk, ++chunk, at.advance(kStages)) {
      auto& stage = memory.stages[at.index];
      const std::int64_t index = staging.index(head, chunk);
      memory.barriers[at.index].empty.wait(at.lap ^ 1);
      fetch(stage.keys, staging.keys[staging.index(call.query_of(head), chunk)]);
      fetch(stage.mixers, staging.mixers[index]);
      fetch(stage.values,
            *reinterpret_cast<const typename Memory::Values*>(staging.values + index * kSlabs + first_slab));
      memory.barriers[at.index].full.arrive_after_copies();
    }
    return ptx::wait_for_all_copies();
  }

  Slab<ByChannel> slab(call, request, head, first_slab + warp);
  ptx::Barrier* held = nullptr;
#pragma unroll 1
  for (int start = request.stored_before; start < request.end(); start += kChunk, at.advance(kStages)) {
    const auto& stage = memory.stages[at.index];
    memory.barriers[at.index].full.wait(at.lap);
    // An arrival can overtake an ldmatrix, so a stage is kept until the next one's turn.
    if (held != nullptr) held->arrive();
    held = &memory.barriers[at.index].empty;
    slab.finish(start, slab.multiply(stage.keys), stage.keys, stage.mixers, stage.values.slabs[warp]);
  }
}

template <int Slabs, bool ByChannel>
void launch_both(const NetCall& call, std::byte* workspace, Stream stream) {
  using Memory = RecurringMemory<Slabs, ByChannel>;
  static_assert(sizeof(Memory) <= kPortableSharedBytes, "every GPU must have room for the stages");
  WorkspaceCursor cursor(workspace);
  const Staging<ByChannel> staging(call, cursor);
  launch_kernel<stage_chunks<ByChannel>>(
      {dim3(staging.chunks, call.key_heads), kStagingThreads, sizeof(StagingMemory<ByChannel>)}, stream, call,
      staging);
  launch_kernel<recur_staged<Slabs, ByChannel>>(
      {dim3(kSlabs / Slabs, call.value_heads(), call.requests.count), (Slabs + 1) * kWarpLanes,
       sizeof(Memory)},
      stream, call, staging);
}

}  // namespace

std::size_t staging_bytes(const NetCall& call) {
  WorkspaceCursor memory;
  call.by_channel() ? static_cast<void>(Staging<true>(call, memory))
                    : static_cast<void>(Staging<false>(call, memory));
  return memory.bytes();
}

void launch_staged(const NetCall& call, int columns, std::byte* workspace, Stream stream) {
  if (call.by_channel()) return launch_both<4, true>(call, workspace, stream);
  (columns == 2 * kSlabColumns ? launch_both<2, false> : launch_both<4, false>)(call, workspace, stream);
}

}  // namespace samebits::deltanet
