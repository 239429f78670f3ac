// Packing for a call with a route for each thread of a team at most. Routes keep their order within an
// expert, so any number of teams can each work it out and agree, which saves a launch.
#pragma once

#include <climits>

#include "ops/moe/packing.hpp"
#include "ops/moe/team.cuh"

namespace samebits::moe {

struct FewRoutes {
  static constexpr int kMax = Team::kThreads;

  RoutePlace places[kMax];
  alignas(16) unsigned experts[kMax];  // Skipped routes sort last.
  alignas(16) int block_starts[kMax];  // A route's row, if that is the first of a block.

  // Fills `places`. One team of the grid also publishes the packing.
  __device__ __forceinline__ void pack(const Call& call, const Packing& packing, const Team& team,
                                       bool publishes) {
    const int routes = call.routes();
    const int expert = team.thread < routes ? call.expert_of(team.thread) : -1;
    const auto key = static_cast<unsigned>(expert);
    experts[team.thread] = key;
    team.sync();
    int lower = 0;
    int rank = 0;
    int later = 0;
    for_each_route(routes, [&](int other) {
      lower += experts[other] < key ? 1 : 0;
      rank += experts[other] == key && other < team.thread ? 1 : 0;
      later += experts[other] == key && other >= team.thread ? 1 : 0;
    });
    const RoutePlace place{expert, lower + rank, rank};
    const int height = packing.block_rows.value;
    const bool starts_block = expert >= 0 && packing.block_rows.divide(rank) * height == rank;
    places[team.thread] = place;
    block_starts[team.thread] = starts_block ? place.row : INT_MAX;
    team.sync();
    if (!publishes || team.thread >= routes) return;

    int block = 0;
    int blocks = 0;
    for_each_route(routes, [&](int other) {
      block += block_starts[other] < place.row ? 1 : 0;
      blocks += block_starts[other] < INT_MAX ? 1 : 0;
    });
    packing.places[team.thread] = place;
    if (starts_block) packing.blocks[block] = {expert, place.row, min(later, height)};
    if (team.thread == 0) *packing.block_count = blocks;
  }

 private:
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
