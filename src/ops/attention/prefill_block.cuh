// A thread block of the wgmma kernel: its warps, its shared memory, and its share of a call.
//
// A block takes 128 queries of one request that read one KV head. Two warpgroups multiply, 64 queries each,
// and the four warps of a third load. Tile t passes through stage t % 4, which loading warp t % 4 fills.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
#include "ops/attention/block.cuh"
#include "ops/attention/call.hpp"
#include "ops/attention/order.hpp"
#include "ptx/stage_ring.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::attention::prefill {

inline constexpr int kHeadSize = 128;
inline constexpr int kQueries = 2 * ptx::kWgmmaRows;
inline constexpr int kMathThreads = 2 * ptx::kWarpgroupThreads;
inline constexpr int kMathWarps = kMathThreads / kWarpSize;
inline constexpr int kThreads = kMathThreads + ptx::kWarpgroupThreads;
inline constexpr int kStages = ptx::kWarpgroupThreads / kWarpSize;

// A tile of keys or of values is two panels, each with 64 columns of every key as ptx::SwizzledRows.
inline constexpr int kRowBytes = 128;
inline constexpr int kPanelBytes = kTileKeys * kRowBytes;
inline constexpr int kTileBytes = kTileKeys * kHeadSize * 2;

struct Params {
  Call call;
  Divisor group;
  Divisor page_size;
  // The host does not know how rows fall to requests, so it counts bundles of kQueries as if `slack` unused
  // queries followed each request.
  int bundles;
  int slack;
  bool in_turns;
};

struct Share {
  Request request;
  int first_query;  // Counted from the request's first, as row * group + head within the group.
  int keys;         // That any of its queries attends to.
  int common_keys;  // That all of them do, but for invalid rows.
};

__device__ __forceinline__ int own_kv_head(const Call& call) {
  return static_cast<int>(blockIdx.x % call.cache.kv_heads);
}

// Keys are needed a step before their values, so each have their own barriers.
struct RingBarriers {
  ptx::StageBarriers stages[kStages];

  __device__ __forceinline__ void wait_until_empty(unsigned tile) {
    stages[tile % kStages].empty.wait((tile / kStages + 1) % 2);
  }
  // By every lane of the loading warp.
  __device__ __forceinline__ void mark_full(unsigned tile) { stages[tile % kStages].full.arrive(); }
  __device__ __forceinline__ void wait_until_full(unsigned tile) {
    stages[tile % kStages].full.wait(tile / kStages % 2);
  }
  // By every multiplying warp, once its wgmma on the tile has finished.
  __device__ __forceinline__ void release(unsigned tile) {
    if (ptx::elect_one()) stages[tile % kStages].empty.arrive();
  }
};

struct Memory {
  alignas(1024) std::byte k[kStages][kTileBytes];
  alignas(1024) std::byte v[kStages][kTileBytes];
  alignas(1024) std::uint32_t ones[8 * kRowBytes / 4];  // The operand that sums weights.
  // For each column, the first position whose value a loader replaced with zero.
  int first_non_finite[kHeadSize];
  RingBarriers k_ring;
  RingBarriers v_ring;
  Share share;
};

}  // namespace samebits::attention::prefill
