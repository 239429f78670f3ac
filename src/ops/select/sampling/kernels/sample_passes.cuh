// The sampler's passes over a row, each of which ends with the whole block group knowing its result.
#pragma once

#include <cstdint>

#include "ops/select/sampling/kernels/tokens.cuh"
#include "ops/select/sampling/op.hpp"

namespace samebits::sampling {

// How many tokens a block lists at least, for a row that is cut. For top-p without top-k it is a guess, and a
// larger nucleus is searched for in the whole row.
__device__ __forceinline__ int tokens_to_list(const Settings& asked, int blocks) {
  constexpr int kLikelyNucleus = 1024;
  return asked.has_top_k() ? ceil_div(asked.top_k, blocks) : min(kLikelyNucleus / blocks, kThreads * 3 / 4);
}

struct Peak {
  Rank best;
  Rank second;
  Rank list_from;
  std::uint32_t has_nan;

  static __device__ __forceinline__ Peak none() { return {0, 0, UINT32_MAX, 0}; }
};

__device__ __forceinline__ Peak across_warp(Peak mine) {
  const Rank best = __reduce_max_sync(kAllLanes, mine.best);
  const bool is_tied = __popc(__ballot_sync(kAllLanes, mine.best == best)) > 1;
  return {best, __reduce_max_sync(kAllLanes, mine.best == best && !is_tied ? mine.second : mine.best),
          __reduce_min_sync(kAllLanes, mine.list_from), __reduce_max_sync(kAllLanes, mine.has_nan)};
}

// A rank that at least `count` of the block's threads reach, or else that of the lowest finite logit.
__device__ __forceinline__ Rank rank_reached_by(int count, Rank mine) {
  constexpr Rank kLastBit = 1 << 14;  // Further bits would hardly shorten the list.
  Rank rank = 0;
#pragma unroll 1
  for (Rank bit = kRankOfZero; bit >= kLastBit; bit /= 2) {
    if (__syncthreads_count(mine >= (rank | bit)) >= count) rank |= bit;
  }
  return max(rank, rank_of(kLowestLogit));
}

// For a row that is cut, enough tokens reach Peak::list_from, or else all finite ones do.
template <bool Vector, bool Clustered>
__device__ __forceinline__ Peak find_peak(BlockGroup<Clustered>& group, const RowSlice<Vector>& row,
                                          const Settings& asked) {
  float best = -kInfinity;
  float second = -kInfinity;
  bool has_nan = false;
  row.fetch_each_vec([&](const Vec8& logits, int /*first*/) {
#pragma unroll
    for (const float logit : logits.values) {
      has_nan |= is_nan(logit);
      second = fmaxf(second, fminf(best, logit));
      best = fmaxf(best, logit);
    }
  });

  const Rank list_from =
      asked.cuts() ? rank_reached_by(tokens_to_list(asked, group.blocks()), rank_of(best)) : 0;
  return group.combine(Peak{rank_of(best), rank_of(second), list_from, has_nan ? 1U : 0U});
}

struct Totals {
  Mass raw;
  Mass tempered;
  Mass listed_mass;
  std::uint32_t listed;
  int best_id;

  static __device__ __forceinline__ Totals none() { return {0, 0, 0, 0, INT32_MAX}; }
};

// In three pieces, whose sums fit the warp's 32-bit adder.
__device__ __forceinline__ Mass sum_across_warp(Mass mine) {
  constexpr int kPieceBits = 22;
  Mass sum = 0;
#pragma unroll
  for (int shift = 0; shift < 64; shift += kPieceBits) {
    const auto piece = static_cast<std::uint32_t>(mine >> shift) % (1U << kPieceBits);
    sum += Mass{__reduce_add_sync(kAllLanes, piece)} << shift;
  }
  return sum;
}

__device__ __forceinline__ Totals across_warp(Totals mine) {
  return {sum_across_warp(mine.raw), sum_across_warp(mine.tempered), sum_across_warp(mine.listed_mass),
          __reduce_add_sync(kAllLanes, mine.listed),
          static_cast<int>(__reduce_min_sync(kAllLanes, static_cast<unsigned>(mine.best_id)))};
}

// What sum_and_list() has to do, beyond summing the raw masses and finding the best token's id.
struct PassOptions {
  bool sums_tempered;
  bool lists;
  float list_from;
};

template <bool Vector, bool Clustered>
__device__ __forceinline__ Totals sum_and_list(BlockGroup<Clustered>& group, const RowSlice<Vector>& row,
                                               const Softmax& raw, const Softmax& tempered, float best,
                                               PassOptions options, Shortlist& shortlist) {
  Totals mine = Totals::none();
  row.for_each_vec([&](const Vec8& logits, int first) {
#pragma unroll
    for (const float logit : logits.values) mine.raw += raw.mass(logit);
    if (options.sums_tempered) {
#pragma unroll
      for (const float logit : logits.values) mine.tempered += tempered.mass(logit);
    }
    const float peak = largest(logits);
    if (peak == best) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        if (logits[i] == best) mine.best_id = min(mine.best_id, first + i);
      }
    }
    if (!options.lists || peak < options.list_from) return;
    const auto is_listed = [&](int slot) { return logits[slot] >= options.list_from; };
    row.for_each_marked(first, is_listed, [&](Key key) {
      shortlist.add(key);
      mine.listed_mass += tempered.mass(logit_of(key));
      ++mine.listed;
    });
  });
  return group.combine(mine);
}

// Appends the other blocks' lists to that of the first, straight after sum_and_list().
template <bool Clustered>
__device__ __forceinline__ void gather_shortlist(const BlockGroup<Clustered>& group, Shortlist& shortlist) {
  if (group.blocks() == 1) return;
  if (group.block() > 0) {
    std::uint32_t start = 0;
    for (int block = 0; block < group.block(); ++block) start += group.template part_of<Totals>(block).listed;
    Key* target = group.in_block(shortlist, 0).keys + start;
    for (unsigned i = threadIdx.x; i < shortlist.count; i += kThreads) {
      target[i] = shortlist.keys[i];
    }
  }
  group.sync();
}

__device__ __forceinline__ Draw across_warp(Draw mine) {
#pragma unroll
  for (int step = 1; step < kWarpLanes; step *= 2) {
    mine.offer({__shfl_xor_sync(kAllLanes, mine.score, step), __shfl_xor_sync(kAllLanes, mine.id, step)});
  }
  return mine;
}

// This thread's best, among kept tokens that include all whose score reaches `bar`.
template <bool Vector>
__device__ __forceinline__ Draw best_draw(const Tokens<Vector>& tokens, const Softmax& softmax,
                                          const Noise& noise, Key least, float bar) {
  Draw best = Draw::none();
  const auto offer = [&](Key key) {
    if (key >= least) best.offer({softmax.score(logit_of(key), noise.gumbel(id_of(key))), id_of(key)});
  };
  if (!tokens.shortlist.empty()) {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < tokens.shortlist.size(); i += kThreads) {
      const Key key = tokens.shortlist[i];
      const std::uint32_t coarse = noise.coarse(id_of(key) / kVecSize).of(id_of(key) % kVecSize);
      if (softmax.may_reach(bar, logit_of(key), coarse)) offer(key);
    }
    return best;
  }
  const float least_logit = logit_of(least);
  tokens.row.for_each_vec([&](const Vec8& logits, int first) {
    if (largest(logits) < least_logit) return;
    const CoarseNoise coarse = noise.coarse(first / kVecSize);
    const auto is_hopeful = [&](int slot) {
      return softmax.may_reach(bar, logits[slot], coarse.of(slot)) && logits[slot] >= least_logit;
    };
    tokens.row.for_each_marked(first, is_hopeful, offer);
  });
  return best;
}

// Only a few tokens may reach the bar, and if the best of them does, it beats all the others. Kept::least
// must be the key of a finite logit.
template <bool Vector, bool Clustered>
__device__ __forceinline__ int draw(BlockGroup<Clustered>& group, const Tokens<Vector>& tokens,
                                    const Softmax& softmax, const Noise& noise, Kept kept) {
  float bar = softmax.likely_score(kept.mass);
  while (true) {
    const Draw winner = group.combine(best_draw(tokens, softmax, noise, kept.least, bar));
    if (winner.score >= bar) return winner.id;
    bar -= 3;  // The best token's score is never below -6.
  }
}

}  // namespace samebits::sampling
