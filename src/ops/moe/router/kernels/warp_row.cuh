// What the routers share: a row of logits in a warp's registers, and the search for its highest ranks.
//
//   lane                0           1            2
//   holds experts       0..C-1      C..2C-1      2C..3C-1     ...    C is Count: 8, 16 or 32
//   and later slot      0           1            2
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "ops/moe/router/op.hpp"
#include "ops/moe/router/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::router {

// Blocks are one warp wide.
__device__ __forceinline__ int row_of_warp() {
  return static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
}

// `source` is the lane's first logit, and the row has `remaining` from there on. Places past its end hold
// minus infinity: they score zero, and lose their ties.
template <bool Vector, int Count>
__device__ __forceinline__ void load_logits(const void* source, DType dtype, int remaining,
                                            float (&logits)[Count]) {
  static_assert(Count % kVecSize == 0, "a lane holds whole vectors");
  constexpr int kVecs = Count / kVecSize;
  RawVec8 raw[kVecs];
#pragma unroll
  for (int i = 0; i < kVecs; ++i) raw[i] = load_raw<Vector>(source, dtype, i * kVecSize, remaining);
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    const Vec8 vec = widen(raw[i], dtype);
#pragma unroll
    for (int j = 0; j < kVecSize; ++j)
      logits[i * kVecSize + j] = i * kVecSize + (Vector ? 0 : j) < remaining ? vec[j] : -INFINITY;
  }
}

// The order's tree: neighbours first.
template <int Lanes>
__device__ __forceinline__ float sum_of_lanes(float term) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) term += __shfl_xor_sync(kAllLanes, term, step);
  return term;
}

// The largest key below `limit`, or 0; a limit of 0 stands for 2^32. Subtracting the limit wraps the keys
// below it to the top, in order, so none needs to be struck out. Hopper adds and compares in one instruction.
template <int Count>
__device__ __forceinline__ std::uint32_t largest_below(const std::uint32_t (&keys)[Count],
                                                       std::uint32_t limit) {
  const std::uint32_t offset = 0 - limit;
  std::uint32_t even = offset;
  std::uint32_t odd = offset;
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    even = __viaddmax_u32(keys[i], offset, even);
    odd = __viaddmax_u32(keys[i + 1], offset, odd);
  }
  return max(even, odd) + limit;
}

template <int Count>
__device__ __forceinline__ Rank warp_max(const Rank (&ranks)[Count]) {
  return __reduce_max_sync(kAllLanes, largest_below(ranks, 0));
}

// Lane j < `count` returns the warp's key of place j. Keys must be distinct.
template <int Count>
__device__ __forceinline__ std::uint32_t draw_keys(const std::uint32_t (&keys)[Count], int count, int lane) {
  __builtin_assume(count > 0);
  std::uint32_t head = largest_below(keys, 0);
  std::uint32_t mine = 0;
#pragma unroll 1
  for (int place = 0; place < count; ++place) {
    // Every lane finds its next key while the reduction is in flight, though only the winner's is used.
    const std::uint32_t winner = __reduce_max_sync(kAllLanes, head);
    const std::uint32_t next = largest_below(keys, head);
    head = head == winner ? next : head;
    mine = lane == place ? winner : mine;
  }
  return mine;
}

// The exact form, in two steps a slot: the highest rank, then the lowest index that holds it.
// Lane j returns the expert of slot j.
template <int Count>
__device__ __forceinline__ int select_by_ranks(Rank (&ranks)[Count], int chosen, int lane) {
  int mine = 0;
#pragma unroll 1
  for (int slot = 0; slot < chosen; ++slot) {
    const Rank top = warp_max(ranks);
    int place = Route::kMaxExperts;
#pragma unroll
    for (int i = Count - 1; i >= 0; --i) place = ranks[i] == top ? i : place;
    const int winner = __reduce_min_sync(kAllLanes, lane * Count + place);
#pragma unroll
    for (int i = 0; i < Count; ++i) ranks[i] = winner - lane * Count == i ? kClosed : ranks[i];
    if (lane == slot) mine = winner;
  }
  return mine;
}

// A 32-bit key is a rank whose low bits give way to the inverted index, so keys are distinct and order the
// experts. A 16-bit logit has nothing in those bits. For wider values the keys are still right unless two of
// the leaders differ only there, so one more is drawn than is chosen, and such a row takes the exact form.
template <int Count>
__device__ __forceinline__ int select_experts(Rank (&ranks)[Count], int chosen, bool from_16_bits, int lane) {
  constexpr std::uint32_t kIndexMask = kWarpLanes * Count - 1;
  static_assert(std::has_single_bit(kIndexMask + 1) && kIndexMask < 1U << 13, "f16 leaves 13 bits free");
  std::uint32_t keys[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) keys[i] = (ranks[i] | kIndexMask) ^ (lane * Count) ^ i;

  const std::uint32_t mine = draw_keys(keys, from_16_bits ? chosen : chosen + 1, lane);
  if (!from_16_bits) {
    const std::uint32_t next = __shfl_down_sync(kAllLanes, mine, 1);
    if (__any_sync(kAllLanes, lane < chosen && (mine ^ next) <= kIndexMask))
      return select_by_ranks(ranks, chosen, lane);
  }
  return static_cast<int>(~mine & kIndexMask);
}

// Closes all but the best groups. `staged` is shared memory for this warp's ranks.
template <int Count>
__device__ __forceinline__ void close_groups(const Call& call, Rank (&ranks)[Count], Rank* staged, int lane) {
#pragma unroll
  for (int i = 0; i < Count; ++i) staged[lane * Count + i] = ranks[i];
  __syncwarp();

  // Each group gets the most lanes that a power of two allows.
  const int lane_bits = __clz(call.groups - 1) - __clz(kWarpLanes - 1);
  const int group_lanes = 1 << lane_bits;
  const int group = lane >> lane_bits;
  const int size = call.group_size.value;
  GroupBest best;
  if (group < call.groups) {
    for (int i = lane & (group_lanes - 1); i < size; i += group_lanes) best.offer(staged[group * size + i]);
  }
  for (int step = 1; step < group_lanes; step *= 2) {
    const GroupBest other{__shfl_xor_sync(kAllLanes, best.first, step),
                          __shfl_xor_sync(kAllLanes, best.second, step)};
    best.offer(other.first);
    best.offer(other.second);
  }
  const Rank mine = best.rank(call.bias != nullptr);
  int ahead = 0;
  for (int rival = 0; rival < call.groups; ++rival) {
    const Rank theirs = __shfl_sync(kAllLanes, mine, rival << lane_bits);
    ahead += theirs > mine || (theirs == mine && rival < group) ? 1 : 0;
  }
  const std::uint32_t open_lanes = __ballot_sync(kAllLanes, ahead < call.top_groups);
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const int expert = lane * Count + i;
    const bool open =
        expert < call.experts && (open_lanes >> (call.group_size.divide(expert) << lane_bits) & 1) != 0;
    if (!open) ranks[i] = kClosed;
  }
}

}  // namespace samebits::router
