#include "core/launch.cuh"
#include "ops/deltanet/kernels/staging.cuh"
#include "ops/deltanet/op.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::deltanet {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockHeads = kThreads / kChains;

// Of a value that each of four adjacent lanes has for its own token.
__device__ __forceinline__ Four of_quad(float own) {
  const auto of_token = [own](int token) { return __shfl_sync(kAllLanes, own, token, kQuad); };
  return {of_token(0), of_token(1), of_token(2), of_token(3)};
}

// For a whole warp, whose first half holds a head's queries and whose second half holds its keys. put(token)
// stores one, and returns the key under which that token's change is stored.
template <class Put>
__device__ __forceinline__ void put_heads(Vec8 (&x)[kQuad], bool is_key, QuadHeads& heads, const Put& put) {
  Vec8 keys[kQuad];
#pragma unroll
  for (int token = 0; token < kQuad; ++token) {
    const Vec8 stored = put(token);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i)
      keys[token][i] = __shfl_sync(kAllLanes, stored[i], static_cast<int>(kChains + threadIdx.x % kChains));
    Four overlaps{};
#pragma unroll
    for (int i = 0; i <= token; ++i) overlaps.of[i] = sum_of_products(x[token], keys[i]);
    if (threadIdx.x % kChains == 0) (is_key ? heads.key_overlaps : heads.query_overlaps)[token] = overlaps;
  }
}

// A thread takes eight channels of one quad. Tokens that the request lacks get values that nothing uses.
template <bool ByChannel>
__global__ void __launch_bounds__(kThreads, 4) stage_quads(NetCall call, Staging staging) {
  ptx::allow_next_kernel();
  const int quad = static_cast<int>(blockIdx.x);
  const int last_head = call.value_of(call.value_heads() - 1);
  const int own_head = static_cast<int>(blockIdx.y * kBlockHeads + threadIdx.x / kChains);
  // Lanes past the last head only keep their warp whole.
  const int head = min(own_head, last_head);
  const int lane = static_cast<int>(threadIdx.x % kChains);
  ptx::wait_for_prior_kernels();

  const int index = last_started(call.requests.count, quad,
                                 [&](int i) { return staging.first_quad(i, call.requests.qo_indptr[i]); });
  const Request request = call.requests.at(index);
  const int skipped = quad - staging.first_quad(index, request.first_row);
  if (!request.is_live() || skipped < 0) return;
  if (request.stored_before / kQuad + skipped >= ceil_div(request.end(), kQuad)) return;
  const int start = request.stored_before + skipped * kQuad;

  // The first warps each take a key head's queries and keys, so a warp never has both them and values.
  const int value_head = head - call.value_of(0);
  const bool is_key = head % 2 == 1;
  const int source = value_head < 0 ? head / 2 + (is_key ? call.key_heads : 0) : head;
  const ConvWindow<kQuad> window(call.qkv, call.conv_weight, request, start, 1,
                                 source * kSize + lane * kVecSize);
  Vec8 x[kQuad];
  if (value_head < 0) {
    window.convolve(x);
    QuadHeads& heads = *staging.heads_of(head / 2, quad);
    if constexpr (ByChannel) {
      ChannelDecay decay(call, head / 2);
      put_heads(x, is_key, heads, [&](int token) {
        decay.take(call, request, start + token);
        return staging.channels_of(head / 2, quad)
            ->put(token, decay.product(), heads.tokens[token], x[token], is_key);
      });
    } else {
      put_heads(x, is_key, heads, [&](int token) {
        heads.tokens[token].put(x[token], is_key);
        return x[token];
      });
    }
    return;
  }
  const QuadGates gates(call, request, start, value_head);
  const TokenGates own = ByChannel ? gates.without_decay(call) : gates.own(call);
  const Four beta = of_quad(own.beta);
  const Four scale = of_quad(own.scale);
  const Four gain = of_quad(own.gain);
  window.convolve(x);
  if (own_head > last_head) return;
  QuadSlice* slice = staging.slice_of(value_head, lane / 2, quad);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    slice->targets[QuadSlice::place(lane % 2 * kVecSize + i)] = {gain.of[0] * x[0][i], gain.of[1] * x[1][i],
                                                                 gain.of[2] * x[2][i], gain.of[3] * x[3][i]};
  }
  *(lane % 2 == 0 ? &slice->beta : &slice->scale) = lane % 2 == 0 ? beta : scale;
}

}  // namespace

std::size_t staging_bytes(const NetCall& call) {
  WorkspaceCursor memory;
  [[maybe_unused]] const Staging counted(call, memory);
  return memory.bytes();
}

void launch_staging(const NetCall& call, const Staging& staging, Stream stream) {
  const Grid grid{.blocks = dim3(staging.quads, ceil_div(call.value_of(call.value_heads()), kBlockHeads)),
                  .threads = dim3(kThreads)};
  if (call.by_channel()) return launch_kernel<stage_quads<true>>(grid, stream, call, staging);
  launch_kernel<stage_quads<false>>(grid, stream, call, staging);
}

}  // namespace samebits::deltanet
