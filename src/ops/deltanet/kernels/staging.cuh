// What a long request's tokens need for the delta rule, worked out in parallel and laid out for bulk copies.
#pragma once

#include <cstdint>

#include "core/workspace.hpp"
#include "ops/deltanet/kernels/rule.cuh"

namespace samebits::deltanet {

// The value columns of a head that one block takes through the tokens.
inline constexpr int kSliceColumns = 16;
inline constexpr int kSlices = kSize / kSliceColumns;

// A value for each token of a quad, moved as one piece.
struct alignas(float4) Four {
  float of[kQuad];
};

struct QuadHeads {
  TokenHeads tokens[kQuad];
  // Of each token's query and key with the keys up to its own.
  Four query_overlaps[kQuad];
  Four key_overlaps[kQuad];
};

struct QuadSlice {
  Four targets[kSliceColumns];
  Four beta;
  Four scale;

  // The two lanes that make a slice then write whole sectors.
  static __device__ __forceinline__ int place(int column) {
    return column % kVecSize * 2 + column / kVecSize;
  }
};

struct Staging {
  Staging(const NetCall& call, WorkspaceCursor& memory)
      : spare_quads(ceil_div(call.requests.max_drafts + 2 * (kQuad - 1), kQuad)),
        quads(call.requests.rows / kQuad + call.requests.count * spare_quads),
        heads(memory.take<QuadHeads>(std::int64_t{call.key_heads} * quads)),
        slices(memory.take<QuadSlice>(std::int64_t{call.value_heads()} * kSlices * quads)),
        channels(memory.take<ChannelHeads>(call.by_channel() ? std::int64_t{call.key_heads} * quads : 0)) {}

  // A request's quads start with that of stored_before.
  [[nodiscard]] __device__ __forceinline__ int first_quad(int request, int first_row) const {
    return first_row / kQuad + request * spare_quads;
  }
  [[nodiscard]] __device__ __forceinline__ QuadHeads* heads_of(int key_head, int quad) const {
    return heads + std::int64_t{key_head} * quads + quad;
  }
  [[nodiscard]] __device__ __forceinline__ ChannelHeads* channels_of(int key_head, int quad) const {
    return channels + std::int64_t{key_head} * quads + quad;
  }
  [[nodiscard]] __device__ __forceinline__ QuadSlice* slice_of(int value_head, int slice, int quad) const {
    return slices + std::int64_t{value_head * kSlices + slice} * quads + quad;
  }

  int spare_quads;  // For each request: its replayed drafts, and a part of a quad at either end.
  int quads;
  QuadHeads* heads;
  QuadSlice* slices;
  ChannelHeads* channels;
};

void launch_staging(const NetCall& call, const Staging& staging, Stream stream);

}  // namespace samebits::deltanet
