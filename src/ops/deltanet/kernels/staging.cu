// The first launch of the staged variants. Block (x, y) makes all that chunk x gives key head y and its value
// heads.
//
// Shared memory: a StagingMemory.
// Barriers: with decays by channel, all threads meet at numbered barrier 1 once those are made.
#include "core/launch.cuh"
#include "ops/deltanet/kernels/staging.cuh"
#include "ptx/barrier.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/prefetch.cuh"

namespace samebits::deltanet {
namespace {

constexpr int kStagingWarps = 4;
constexpr int kStagingThreads = kStagingWarps * kWarpLanes;
constexpr int kRunTokens = 4;  // That a thread convolves at once.

template <Form F>
struct StagingMemory {
  static constexpr int kHeads = kByChannel<F> ? 1 : kStagingWarps;  // At once.

  Keys<F> keys;
  Mixers<F> mixers[kHeads];
  Gates gates[kHeads];
  ChannelScratch<F> scratch;
};

// The values and the gates are loaded only after the keys' arithmetic.
__device__ __forceinline__ void prefetch_later_inputs(const NetCall& call, const Request& request,
                                                      const ChunkTokens& tokens, int first_head) {
  constexpr int kLine = 64;  // Values of 16 bits.
  constexpr int kRowLines = kStagingThreads / kChunk;
  const auto line = static_cast<int>(threadIdx.x % kRowLines);
  const auto token = static_cast<int>(threadIdx.x / kRowLines);
  if (token < tokens.first || token >= tokens.count) return;
  const int row = request.row_of(tokens.start + token);
  if (line >= kRowLines - 2) {
    const Matrix& gate = line % 2 == 0 ? call.a.rows : call.b.rows;
    ptx::prefetch_to_l2(address_of(gate.row(row), gate.dtype, first_head));
  } else if (line * kLine < call.group.value * kSize) {
    ptx::prefetch_to_l2(address_of(call.qkv.rows.row(row), call.qkv.rows.dtype,
                                   call.value_of(first_head) * kSize + line * kLine));
  }
}

// What is not convolved reaches no result, but must be finite to be quick.
template <Form F>
__device__ __forceinline__ void clear(const ChunkTokens& tokens, const ValueTargets<F>& values,
                                      StagingMemory<F>& memory) {
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < sizeof(memory) / sizeof(uint4); i += kStagingThreads)
    reinterpret_cast<uint4*>(&memory)[i] = {};
  const auto token = static_cast<int>(threadIdx.x % kChunk);
  if (token >= round_up(tokens.count, kRunTokens)) {
#pragma unroll 1
    for (int vec = static_cast<int>(threadIdx.x / kChunk); vec < values.heads * kChains;
         vec += kStagingThreads / kChunk)
      values.slabs[vec / kChains * values.head_stride + vec % kChains / 2].put(token, vec % 2, filled_vec(0));
  }
  __syncthreads();
}

template <Form F>
__global__ void __launch_bounds__(kStagingThreads, F == Form::plain ? 6 : 4)
    stage_chunks(const __grid_constant__ NetCall call, const Staging<F> staging) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<StagingMemory<F>*>(shared);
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
  const auto tokens = ChunkTokens::of(request, request.stored_before + skipped * kChunk);
  const ValueTargets<F> values{first_head, call.group.value, 0,
                               staging.values + staging.index(first_head, chunk) * kSlabs,
                               std::int64_t{staging.chunks} * kSlabs};
  prefetch_later_inputs(call, request, tokens, first_head);
  if (tokens.first > 0 || tokens.count < kChunk) clear(tokens, values, memory);

  if constexpr (kByChannel<F>)
    make_channel_decays(call, request, tokens, first_head, thread, kStagingThreads, memory.keys,
                        memory.scratch);
  convolve_chunk<kRunTokens, kSlabs>(call, request, tokens, values, thread, kStagingThreads, memory.keys,
                                     memory.scratch, [] {
                                       if (kByChannel<F>) ptx::meet_numbered(1, kStagingThreads);
                                     });
  __syncthreads();

  const auto store = [](uint4* target, const uint4* source) { *target = *source; };
  for_each_piece<kStagingThreads>(staging.keys[staging.index(key_head, chunk)], memory.keys, store);
  // Blocks start at different warps, which lie on different schedulers.
  const int own = (warp + chunk) % kStagingWarps;
#pragma unroll 1
  for (int head = first_head + own; head < first_head + call.group.value; head += kStagingWarps) {
    Mixers<F>& mixers = memory.mixers[own];
    make_gates(call, request, tokens.start, head, memory.gates[own], mixers);
#pragma unroll
    for (const int rows : {kQueryRows, kKeyRows})
      make_factors(rows, kChunk, memory.keys, memory.scratch, memory.gates[own], mixers);
    __syncwarp();
    for_each_piece<kWarpLanes>(staging.mixers[staging.index(head, chunk)], mixers, store);
    __syncwarp();
  }
}

}  // namespace

std::size_t staging_bytes(const NetCall& call) {
  WorkspaceCursor memory;
  in_form(call, [&]<Form F>() { static_cast<void>(Staging<F>(call, memory)); });
  return memory.bytes();
}

void launch_staging(const NetCall& call, std::byte* workspace, Stream stream) {
  in_form(call, [&]<Form F>() {
    WorkspaceCursor cursor(workspace);
    const Staging<F> staging(call, cursor);
    launch_kernel<stage_chunks<F>>(
        {dim3(staging.chunks, call.key_heads), kStagingThreads, sizeof(StagingMemory<F>)}, stream, call,
        staging);
  });
}

}  // namespace samebits::deltanet
