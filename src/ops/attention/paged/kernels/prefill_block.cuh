// The shape and the shared memory of a block of the wgmma kernel. Tiles are counted on from one bundle of
// queries to the next, and tile t passes through stage t % kStages.
//
// A warpgroup has registers for the sums of 64 queries by 128 columns. So at head size 128 each has its own
// queries. At 256 both score and weigh the same queries, and each sums half of the columns.
#pragma once

#include <cuda.h>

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

inline constexpr int kMaxRounds = 64;

struct Params {
  CUtensorMap k_map;
  CUtensorMap v_map;
  int box_keys;  // Zero if the copy engine cannot address the cache.
  Call call;
  Divisor group;
  Divisor page_size;
  Divisor kv_heads;
  // The host does not know how rows fall to requests, so it counts bundles of a block's queries as if
  // `slack` unused queries followed each request.
  int bundles;
  int slack;
  Divisor rounds;  // In each, a block takes one bundle for one KV head.
  bool in_turns;
};

struct Work {
  Request request;
  int kv_head;      // Negative in a round without work.
  int first_query;  // Counted from the request's first, as row * group + head within the group.
  int keys;         // That any of its queries attends to.
  int common_keys;  // That all of them do, but for invalid rows.
  int request_keys;
};

// For each column, the first position whose value a loader replaced with zero. A block's walks are numbered
// from 1, and a later one's note outranks an earlier one's, so nothing needs clearing between them.
template <int HeadSize>
struct NonFiniteNotes {
  static constexpr int kWalks = kLoadingWarps + 1;  // The loaders are at most a walk ahead in each stage.
  static constexpr int kLast = kMaxKeys - 1;

  int notes[kWalks][HeadSize];
  int noted[kWalks];  // The last walk that has a note there.

  __device__ __forceinline__ void add(int walk, int column, int position) {
    atomicMax(&notes[walk % kWalks][column], rank(walk, position));
    atomicMax(&noted[walk % kWalks], walk);
  }
  [[nodiscard]] __device__ __forceinline__ bool has_any(int walk) const {
    return noted[walk % kWalks] == walk;
  }
  [[nodiscard]] __device__ __forceinline__ bool has_before(int walk, int column, int length) const {
    return length > 0 && notes[walk % kWalks][column] >= rank(walk, length - 1);
  }
  static __device__ __forceinline__ int rank(int walk, int position) {
    return walk * (kLast + 1) + kLast - position;
  }
};

// Keys are needed a step before their values, so each have their own barriers.
template <int Stages>
struct RingBarriers {
  ptx::StageBarriers stages[Stages];

  __device__ __forceinline__ void wait_until_empty(unsigned tile) {
    stages[tile % Stages].empty.wait((tile / Stages + 1) % 2);
  }
  // Every lane of the loading warp arrives.
  __device__ __forceinline__ ptx::Barrier& full(unsigned tile) { return stages[tile % Stages].full; }
  __device__ __forceinline__ void wait_until_full(unsigned tile) {
    stages[tile % Stages].full.wait(tile / Stages % 2);
  }
  // By every multiplying warp, once its wgmma on the tile has finished.
  __device__ __forceinline__ void release(unsigned tile) {
    if (ptx::elect_one()) stages[tile % Stages].empty.arrive();
  }
};

// Each warp's next queries and finished heads, so that global memory sees whole rows.
template <bool SharesQueries>
struct QueryMemory {
  using WarpHeads = SwizzledHeads<kWarpQueries, kWarpgroupColumns * 2 / kChunkBytes>;

  alignas(1024) WarpHeads next_queries[kMathWarps];
  WarpHeads finished[kMathWarps];
};
// There is no room for those. These are the columns that registers have no room for, as panels.
template <>
struct QueryMemory<true> {
  alignas(1024) std::byte q[kWarpgroupPanels][ptx::kWgmmaRows * kRowBytes];
};

template <int HeadSize>
struct Memory : QueryMemory<WgmmaShape<HeadSize>::kSharesQueries> {
  static constexpr int kStages = WgmmaShape<HeadSize>::kStages;
  static constexpr int kTileBytes = WgmmaShape<HeadSize>::kTileBytes;

  alignas(1024) std::byte k[kStages][kTileBytes];
  alignas(1024) std::byte v[kStages][kTileBytes];
  alignas(1024) std::uint32_t ones[8 * kRowBytes / 4];  // The operand that sums weights.
  NonFiniteNotes<HeadSize> non_finite;
  RingBarriers<kStages> k_ring;
  RingBarriers<kStages> v_ring;
  ptx::Barrier landed[kStages];
  Work work[kMaxRounds];
};

}  // namespace samebits::attention::prefill
