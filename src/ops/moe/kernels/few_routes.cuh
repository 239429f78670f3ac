// Packing for a call with a route for each thread of a warpgroup at most. Routes keep their order within an
// expert, so any number of warpgroups can each work it out and agree, which saves a launch.
#pragma once

#include "ops/moe/kernels/packing.hpp"
#include "ops/moe/kernels/warpgroup.cuh"

namespace samebits::moe {

struct FewRoutes {
  static constexpr int kMax = Warpgroup::kThreads;

  RoutePlace places[kMax];
  alignas(16) int keys[kMax];          // By expert, then by route. Skipped routes sort last.
  alignas(16) int block_starts[kMax];  // A route's row, if that is the first of a block.

  // Fills `places`. One warpgroup of the grid also publishes the packing.
  __device__ __forceinline__ void pack(const Call& call, const Packing& packing, const Warpgroup& warpgroup,
                                       bool publishes) {
    const int routes = call.routes();
    const int expert = warpgroup.thread < routes ? call.expert_of(warpgroup.thread) : -1;
    const int first_key = (expert >= 0 ? expert : call.experts()) * kMax;
    keys[warpgroup.thread] = first_key + warpgroup.thread;
    warpgroup.sync();
    int first_row = 0;
    int row = 0;
    for_each_route(routes, [&](int other) {
      first_row += is_below(keys[other], first_key);
      row += is_below(keys[other], first_key + warpgroup.thread);
    });
    const int rank = row - first_row;
    const RoutePlace place{expert, row, rank};
    const int height = packing.block_rows.value;
    const bool starts_block = expert >= 0 && packing.block_rows.divide(rank) * height == rank;
    places[warpgroup.thread] = place;
    block_starts[warpgroup.thread] = starts_block ? row : kMax;
    warpgroup.sync();
    if (!publishes || warpgroup.thread >= routes) return;

    int block = 0;
    int blocks = 0;
    int end_row = 0;
    for_each_route(routes, [&](int other) {
      block += is_below(block_starts[other], row);
      blocks += is_below(block_starts[other], kMax);
      end_row += is_below(keys[other], first_key + kMax);
    });
    packing.places[warpgroup.thread] = place;
    if (starts_block) packing.blocks[block] = {expert, place.row, min(end_row - row, height)};
    if (warpgroup.thread == 0) *packing.block_count = blocks;
    if (packing.sources == nullptr) return;
    packing.sources[row] = call.slots.divide(warpgroup.thread);
    if (starts_block) packing.counters[block + 1] = 0;
    if (warpgroup.thread == 0) packing.counters[0] = 0;
  }

 private:
  // 1 or 0. Added to a count, it takes two instructions where a comparison takes three.
  static __device__ __forceinline__ int is_below(int a, int b) {
    return static_cast<int>(static_cast<unsigned>(a - b) >> 31);
  }

  // It may visit a few entries past the last route, which look like skipped ones.
  template <class Visit>
  static __device__ __forceinline__ void for_each_route(int routes, const Visit& visit) {
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (int first = 0; first < routes; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(first + i);
    }
  }
};

}  // namespace samebits::moe
