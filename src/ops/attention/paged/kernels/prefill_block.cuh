// The shape and the shared memory of a block of the wgmma kernel. Tile t passes through stage t % kStages.
//
// A warpgroup has registers for the sums of 64 queries by 128 columns. So at head size 128 each has its own
// queries. At 256 both score and weigh the same queries, and each sums half of the columns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
#include "ops/attention/kernels/block.cuh"
#include "ops/attention/order.hpp"
#include "ops/attention/paged/op.hpp"
#include "ptx/stage_ring.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::attention::prefill {

inline constexpr int kWarpgroupColumns = 128;
inline constexpr int kMathThreads = 2 * ptx::kWarpgroupThreads;
inline constexpr int kMathWarps = kMathThreads / kWarpSize;
inline constexpr int kThreads = kMathThreads + ptx::kWarpgroupThreads;
inline constexpr int kLoadingWarps = ptx::kWarpgroupThreads / kWarpSize;

// A tile of keys or of values is made of panels, each with 64 columns of every key as ptx::SwizzledRows.
inline constexpr int kRowBytes = 128;
inline constexpr int kPanelBytes = kTileKeys * kRowBytes;
inline constexpr int kPanelColumns = kRowBytes / 2;
inline constexpr int kWarpgroupPanels = kWarpgroupColumns / kPanelColumns;

constexpr int block_queries(int head_size) { return 2 * ptx::kWgmmaRows * kWarpgroupColumns / head_size; }

template <int HeadSize>
struct WgmmaShape {
  static_assert(HeadSize == kWarpgroupColumns || HeadSize == 2 * kWarpgroupColumns,
                "one or two warpgroups must cover a head");
  static constexpr bool kSharesQueries = HeadSize > kWarpgroupColumns;
  static constexpr int kQueries = block_queries(HeadSize);
  static constexpr int kStages = kSharesQueries ? 3 : kLoadingWarps;  // A fourth would not fit.
  static constexpr int kTileBytes = kTileKeys * HeadSize * 2;
  static_assert(kStages <= kLoadingWarps, "each stage needs a loading warp of its own");
};

struct Params {
  Call call;
  Divisor group;
  Divisor page_size;
  // The host does not know how rows fall to requests, so it counts bundles of a block's queries as if
  // `slack` unused queries followed each request.
  int bundles;
  int slack;
  bool in_turns;
};

struct BlockWork {
  Request request;
  int first_query;  // Counted from the request's first, as row * group + head within the group.
  int keys;         // That any of its queries attends to.
  int common_keys;  // That all of them do, but for invalid rows.
};

__device__ __forceinline__ int own_kv_head(const Call& call) {
  return static_cast<int>(blockIdx.x % call.cache.kv_heads);
}

// Keys are needed a step before their values, so each have their own barriers.
template <int Stages>
struct RingBarriers {
  ptx::StageBarriers stages[Stages];

  __device__ __forceinline__ void wait_until_empty(unsigned tile) {
    stages[tile % Stages].empty.wait((tile / Stages + 1) % 2);
  }
  // By every lane of the loading warp.
  __device__ __forceinline__ void mark_full(unsigned tile) { stages[tile % Stages].full.arrive(); }
  __device__ __forceinline__ void wait_until_full(unsigned tile) {
    stages[tile % Stages].full.wait(tile / Stages % 2);
  }
  // By every multiplying warp, once its wgmma on the tile has finished.
  __device__ __forceinline__ void release(unsigned tile) {
    if (ptx::elect_one()) stages[tile % Stages].empty.arrive();
  }
};

// The columns of shared queries that registers have no room for, as panels.
template <bool SharesQueries>
struct QueryPanels {};
template <>
struct QueryPanels<true> {
  alignas(1024) std::byte q[kWarpgroupPanels][ptx::kWgmmaRows * kRowBytes];
};

template <int HeadSize>
struct Memory : QueryPanels<WgmmaShape<HeadSize>::kSharesQueries> {
  static constexpr int kStages = WgmmaShape<HeadSize>::kStages;
  static constexpr int kTileBytes = WgmmaShape<HeadSize>::kTileBytes;

  alignas(1024) std::byte k[kStages][kTileBytes];
  alignas(1024) std::byte v[kStages][kTileBytes];
  alignas(1024) std::uint32_t ones[8 * kRowBytes / 4];  // The operand that sums weights.
  // For each column, the first position whose value a loader replaced with zero.
  int first_non_finite[HeadSize];
  RingBarriers<kStages> k_ring;
  RingBarriers<kStages> v_ring;
  BlockWork work;
};

}  // namespace samebits::attention::prefill
