// What the first launch of a staged variant leaves for the second.
#pragma once

#include "core/workspace.hpp"
#include "ops/deltanet/kernels/chunk.cuh"

namespace samebits::deltanet {

// By head, and then by chunk.
template <Form F>
struct Staging {
  Staging(const NetCall& call, WorkspaceCursor& memory)
      : spare_chunks(ceil_div(call.requests.max_drafts + 2 * (kChunk - 1), kChunk)),
        chunks(call.requests.rows / kChunk + call.requests.count * spare_chunks),
        keys(memory.take<Keys<F>>(std::int64_t{call.key_heads} * chunks)),
        mixers(memory.take<Mixers<F>>(std::int64_t{call.value_heads()} * chunks)),
        values(memory.take<SlabValues<F>>(std::int64_t{call.value_heads()} * chunks * kSlabs)) {}

  // A request's chunks start with that of stored_before.
  [[nodiscard]] __device__ __forceinline__ int first_chunk(int request, int first_row) const {
    return first_row / kChunk + request * spare_chunks;
  }
  [[nodiscard]] __device__ __forceinline__ std::int64_t index(int head, int chunk) const {
    return std::int64_t{head} * chunks + chunk;
  }

  int spare_chunks;  // For each request: its replayed drafts, and a part of a chunk at either end.
  int chunks;
  Keys<F>* keys;
  Mixers<F>* mixers;
  SlabValues<F>* values;
};

// Calls copy(to, from) for this thread's share of 16-byte pieces.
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

void launch_staging(const NetCall& call, std::byte* workspace, Stream stream);

}  // namespace samebits::deltanet
