// The delta rule for few rows a request. Block (x, y, z) keeps a few slabs of head y of request z in
// registers, and convolves what they need itself. For each chunk:
//
//   slab warps     gates and decays   | products with the matrix | changes, results and the matrix |
//   helper warps   the convolution    | the factors              |                                 |
//
// Where operands are split, the slab warps also narrow the matrix during the convolution.
//
// Shared memory: a DirectMemory, and `decayed`.
// Barriers: all threads meet at numbered barrier 1, drawn as a bar. With decays by channel, the slab warps
// arrive at `decayed`, where the helpers wait for those.
#include "core/launch.cuh"
#include "ops/deltanet/kernels/slab.cuh"
#include "ptx/barrier.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/prefetch.cuh"

namespace samebits::deltanet {
namespace {

constexpr int kThreads = 256;

template <int Slabs, Form F>
struct DirectMemory {
  Keys<F> keys;
  SlabValues<F> values[Slabs];
  Mixers<F> mixers;
  Gates gates;
  ChannelScratch<F> scratch;
  ParkedSlab<F> parked[Slabs];
};

// Brings weights and state from DRAM while the kernel before still runs. The indices may not be final yet,
// which would only waste the prefetch.
template <int Slabs>
__device__ __forceinline__ void prefetch_state(const NetCall& call, int head, int first_column) {
  constexpr int kLine = 64;  // Values of 16 bits.
  constexpr int kRowLines = 8;
  const auto thread = static_cast<int>(threadIdx.x);
  const int slot = __ldcg(call.requests.states + blockIdx.z);
  const int settled = __ldcg(call.requests.settled_before + blockIdx.z);
  // Two lines each of the key, the query and the block's values, and then a and b.
  const int line = thread % kRowLines;
  const int channel = line < 4
                          ? (line < 2 ? call.key_of(head) : call.query_of(head)) * kSize + line % 2 * kLine
                          : call.value_of(head) * kSize + first_column / kLine * kLine;
  const int decay = call.by_channel() ? head * kSize + line % 2 * kLine : head;
  if (thread / kRowLines < kConvTaps)
    ptx::prefetch_to_l2(address_of(call.conv_weight.data, call.conv_weight.dtype,
                                   channel * kConvTaps + thread / kRowLines * kLine));
  ptx::prefetch_to_l2(address_of(call.a_log.data, call.a_log.dtype, head));
  ptx::prefetch_to_l2(address_of(call.dt_bias.data, call.dt_bias.dtype, decay));
  if (slot < 0 || slot >= call.requests.slots || settled <= 0) return;
  if (settled >= kChunk) {
#pragma unroll
    for (int i = 0; i < Slabs * kSlabColumns * kSize; i += kThreads * 16)
      ptx::prefetch_to_l2(call.stored_column(slot, head, first_column) + i + thread * 16);
  }
  const int position = settled - 1 - thread / kRowLines;
  if (position < max((line / 2 == 1 ? settled - 1 : settled & -kChunk) - (kConvTaps - 1), 0)) return;
  ptx::prefetch_to_l2(line < 5   ? address_of(call.qkv.kept(slot, position), call.qkv.rows.dtype, channel)
                      : line < 7 ? address_of(call.a.kept(slot, position), call.a.rows.dtype, decay)
                                 : address_of(call.b.kept(slot, position), call.b.rows.dtype, head));
}

template <int Slabs, Form F>
__global__ void __launch_bounds__(kThreads, 2) recur_directly(const __grid_constant__ NetCall call) {
  constexpr int kSlabThreads = Slabs * kWarpLanes;
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<DirectMemory<Slabs, F>*>(shared);
  __shared__ ptx::Barrier decayed;
  if (kByChannel<F> && threadIdx.x == 0) decayed.init(kSlabThreads);
  ptx::allow_next_kernel();
  const auto head = static_cast<int>(blockIdx.y);
  const int first_slab = static_cast<int>(blockIdx.x) * Slabs;
  const auto thread = static_cast<int>(threadIdx.x);
  // The shuffle tells the compiler that this is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, thread / kWarpLanes, 0);
  prefetch_state<Slabs>(call, head, first_slab * kSlabColumns);
  // Tokens that the request lacks reach no result, but must be finite to be quick.
  constexpr unsigned kClearedVecs = (sizeof(memory) - sizeof(memory.parked)) / sizeof(uint4);
#pragma unroll 4
  for (unsigned i = thread; i < kClearedVecs; i += kThreads) shared[i] = {};
  __syncthreads();
  ptx::wait_for_prior_kernels();

  const Request request = call.requests.at(static_cast<int>(blockIdx.z));
  if (!request.is_live()) return;
  const auto meet = [] { ptx::meet_numbered(1, kThreads); };
  if (warp < Slabs) {
    Slab<F> slab(call, request, head, first_slab + warp);
#pragma unroll 1
    for (int start = request.stored_before;; start += kChunk) {
      const auto tokens = ChunkTokens::of(request, start);
      if constexpr (kByChannel<F>) {
        make_channel_decays(call, request, tokens, head, thread, kSlabThreads, memory.keys, memory.scratch);
        decayed.arrive();
      }
      if (warp == 0) make_gates(call, request, start, head, memory.gates, memory.mixers);
      const Sums changes = slab.write_results(start, memory.keys, memory.mixers, memory.values[warp],
                                              memory.parked[warp], meet);
      if (tokens.count < kChunk) return;
      slab.update(start, changes, memory.keys, memory.mixers, memory.parked[warp]);
      if (start + kChunk == request.stored_after) slab.store();
      if (start + kChunk == request.end()) return;
      meet();
    }
  }
#pragma unroll 1
  for (int start = request.stored_before;; start += kChunk) {
    const auto tokens = ChunkTokens::of(request, start);
    convolve_chunk<2, Slabs>(call, request, tokens, {head, 1, first_slab, memory.values, 0},
                             thread - kSlabThreads, kThreads - kSlabThreads, memory.keys, memory.scratch,
                             [&] {
                               if (kByChannel<F>) decayed.wait((start - request.stored_before) / kChunk % 2);
                             });
    meet();
    // On other schedulers than the first two slabs.
    if (warp >= 6)
      make_factors(warp == 6 ? kKeyRows : kQueryRows, tokens.count, memory.keys, memory.scratch, memory.gates,
                   memory.mixers);
    meet();
    if (start + kChunk >= request.end()) return;
    meet();
  }
}

template <int Slabs, Form F>
void launch_slabs(const NetCall& call, Stream stream) {
  launch_kernel<recur_directly<Slabs, F>>({dim3(kSlabs / Slabs, call.value_heads(), call.requests.count),
                                           kThreads, sizeof(DirectMemory<Slabs, F>)},
                                          stream, call);
}

}  // namespace

void launch_direct(const NetCall& call, int columns, Stream stream) {
  in_form(call, [&]<Form F>() {
    if constexpr (!kByChannel<F>) {
      if (columns == 2 * kSlabColumns) return launch_slabs<2, F>(call, stream);
    }
    launch_slabs<4, F>(call, stream);
  });
}

}  // namespace samebits::deltanet
