// The sampler; see docs/orders/sampling.md. A block or a cluster takes each row, in runs of 256 logits that
// go to the blocks' warps in turn. The row's settings decide on the device which passes it makes, so one
// captured graph serves all settings.
//
//   find_peak --> sum_and_list --+--> gather_shortlist --> CutoffSearch --+--> draw, unless greedy
//                                +------- without top-k or top-p ---------+
//
// Shared memory: [the group's slots and inboxes] [two sets of bins] [the shortlist].
// Barriers: the gather and the search reach into other blocks' memory, so they use the cluster's barrier.
// The other steps end in combine(), between whose two __syncthreads() the first warp sends its value to all
// blocks and waits for an inbox's `landed`.
#pragma once

#include <cstdint>

#include "core/launch.cuh"
#include "ops/select/sampling/kernels/tokens.cuh"
#include "ops/select/sampling/op.hpp"
#include "ptx/dependent_launch.cuh"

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

struct Tally {
  Mass mass;
  std::uint32_t count;

  static __device__ __forceinline__ Tally goal_of_count(std::uint32_t count) { return {UINT64_MAX, count}; }
  static __device__ __forceinline__ Tally goal_of_mass(Mass mass) { return {mass, UINT32_MAX}; }

  __device__ __forceinline__ Tally operator+(Tally other) const {
    return {mass + other.mass, count + other.count};
  }
  __device__ __forceinline__ Tally operator-(Tally other) const {
    return {mass - other.mass, count - other.count};
  }
  [[nodiscard]] __device__ __forceinline__ bool reaches(Tally goal) const {
    return mass >= goal.mass || count >= goal.count;
  }
};

// The search for where top-k or top-p cuts a row. Each pass tallies an interval of keys into bins, and the
// bin in which the goal is reached becomes the next interval.
class CutoffSearch {
  static constexpr int kBinBits = 8;
  static constexpr int kBins = 1 << kBinBits;
  static_assert(kBins <= kThreads, "a thread sums each bin");

  // The best keys go to bin 0.
  struct Bins {
    std::uint32_t counts[kBins];
    std::uint32_t low_words[kBins];
    std::uint32_t high_words[kBins];

    // Shared memory has no 64-bit addition, so the thread that overflows a low word carries.
    __device__ __forceinline__ void add(unsigned bin, Mass mass) {
      const auto low = static_cast<std::uint32_t>(mass);
      atomicAdd(&counts[bin], 1U);
      const std::uint32_t carry = atomicAdd(&low_words[bin], low) > ~low ? 1 : 0;
      const std::uint32_t high = static_cast<std::uint32_t>(mass >> 32) + carry;
      if (high != 0) atomicAdd(&high_words[bin], high);
    }
    [[nodiscard]] __device__ __forceinline__ Tally at(unsigned bin) const {
      return {Mass{high_words[bin]} << 32 | low_words[bin], counts[bin]};
    }
    __device__ __forceinline__ void clear(unsigned bin) {
      counts[bin] = low_words[bin] = high_words[bin] = 0;
    }
  };

  // The first bin that reaches the goal, or else the last. The tallies start at the row's best token.
  struct Finding {
    Tally before;
    Tally through;
    unsigned bin;
  };

 public:
  struct Memory {
    Bins bins[2];  // Other blocks may still be reading the last pass's.
    Tally of_warps[kWarps];
    Finding finding;
  };

  // The block must synchronise before the first search.
  __device__ __forceinline__ explicit CutoffSearch(Memory& memory) : memory_(memory) {
    if (threadIdx.x < kBins) memory.bins[0].clear(threadIdx.x);
  }

  // The fewest of the best tokens that reach the goal, or else all from `low` up. None is above `high`.
  template <bool Vector, bool Clustered>
  __device__ __forceinline__ Kept find(const BlockGroup<Clustered>& group, const Tokens<Vector>& tokens,
                                       const Softmax& softmax, Key low, Key high, Tally goal) {
    // Most keys are those of logits near zero, so the first pass looks only at eight octaves below the best.
    constexpr Key kFirstReach = (Key{8} << (23 + kIdBits)) - 1;
    Key from = high - min(high - low, kFirstReach);
    Tally above{};
    while (true) {
      const int shift = max(64 - __clzll(static_cast<std::int64_t>(high - from)) - kBinBits, 0);
      Bins& bins = memory_.bins[parity_];
      tokens.for_each(from, high, [&](Key key) {
        bins.add(static_cast<unsigned>((high - key) >> shift), softmax.mass(logit_of(key)));
      });
      const Finding found = finish_pass(group, above, goal);
      if (found.through.reaches(goal)) {
        high -= Key{found.bin} << shift;
        low = from = high - min(high - from, (Key{1} << shift) - 1);
        const bool keeps_bin =
            found.through.count == found.before.count + 1 || found.through.count == goal.count;
        if (keeps_bin) return {from, found.through.mass};
        above = found.before;
      } else {
        if (from == low) return {low, found.through.mass};
        high = from - 1;
        from = low;
        above = found.through;
      }
    }
  }

 private:
  template <bool Clustered>
  __device__ __forceinline__ Finding finish_pass(const BlockGroup<Clustered>& group, Tally above,
                                                 Tally goal) {
    const unsigned bin = threadIdx.x;
    group.sync();
    Tally mine{};
    if (bin < kBins) {
#pragma unroll 4
      for (int block = 0; block < group.blocks(); ++block) {
        mine = mine + group.in_block(memory_.bins[parity_], block).at(bin);
      }
      memory_.bins[parity_ ^ 1].clear(bin);
    }
    const Tally through = above + sum_through_bin(mine);
    const Tally before = through - mine;
    if (bin < kBins && !before.reaches(goal) && (through.reaches(goal) || bin == kBins - 1))
      memory_.finding = {before, through, bin};
    parity_ ^= 1;
    __syncthreads();
    return memory_.finding;
  }

  __device__ __forceinline__ Tally sum_through_bin(Tally sum) {
    const unsigned lane = threadIdx.x % kWarpLanes;
    const unsigned warp = threadIdx.x / kWarpLanes;
#pragma unroll
    for (unsigned step = 1; step < kWarpLanes; step *= 2) {
      const Tally lower{__shfl_up_sync(kAllLanes, sum.mass, step),
                        __shfl_up_sync(kAllLanes, sum.count, step)};
      if (lane >= step) sum = sum + lower;
    }
    if (lane == kWarpLanes - 1) memory_.of_warps[warp] = sum;
    __syncthreads();
#pragma unroll
    for (unsigned earlier = 0; earlier < kBins / kWarpLanes - 1; ++earlier) {
      if (earlier < warp) sum = sum + memory_.of_warps[earlier];
    }
    return sum;
  }

  Memory& memory_;
  int parity_ = 0;
};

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

struct BlockMemory {
  BlockGroupMemory group;
  CutoffSearch::Memory search;
  Shortlist shortlist;
};

template <bool Vector, bool Clustered>
__device__ __forceinline__ void sample_as_group(const Call& call, int blocks, BlockMemory& memory) {
  BlockGroup<Clustered> group(memory.group, blocks);
  CutoffSearch search(memory.search);
  if (threadIdx.x == 0) memory.shortlist.count = 0;
  const unsigned row = blockIdx.x / group.blocks();
  Tokens<Vector> tokens{{call.logits.row<float>(row), static_cast<int>(call.logits.columns), group}, {}};
  ptx::wait_for_prior_kernels();

  const Settings asked = call.settings(row);
  const Peak peak = find_peak(group, tokens.row, asked);
  const float best = value_of(peak.best);
  const float second = value_of(peak.second);
  const bool has_distribution = peak.has_nan == 0 && fabsf(best) < kInfinity;
  const bool draws = has_distribution && asked.draws();
  const bool cuts = draws && asked.cuts();
  const bool sums_tempered = draws && !asked.has_top_k() && asked.temperature != 1;
  const float list_from = value_of(peak.list_from);
  const Softmax softmax(best, second, asked.temperature);
  const Totals totals = sum_and_list(group, tokens.row, Softmax(best, second, 1), softmax, best,
                                     {sums_tempered, cuts, list_from}, memory.shortlist);
  // Nothing equals the best of a row that is all NaN.
  int id = totals.best_id < asked.vocabulary ? totals.best_id : 0;
  Kept kept{key_of(kLowestLogit, kLastId), sums_tempered ? totals.tempered : totals.raw};

  if (cuts) {
    bool by_count = asked.has_top_k();
    const auto nucleus = [&] { return Tally::goal_of_mass(softmax.nucleus_mass(kept.mass, asked.top_p)); };
    Tally goal = by_count ? Tally::goal_of_count(asked.top_k) : nucleus();
    if (by_count || totals.listed_mass >= goal.mass) {
      kept.least = key_of(list_from, kLastId);
      if (totals.listed <= Shortlist::kCapacity) {
        gather_shortlist(group, memory.shortlist);
        if (group.block() > 0) return;
        group.go_on_alone();
        tokens.shortlist = {memory.shortlist.keys, totals.listed};
      }
    }
    // Top-k and then top-p, as a loop so that there is one copy of the search.
    while (true) {
      kept = search.find(group, tokens, softmax, kept.least, key_of(best, id), goal);
      if (!by_count || !asked.has_top_p()) break;
      by_count = false;
      goal = nucleus();
    }
    // No block may end while another reads its bins. The draw sees to that too, but not visibly to racecheck.
    if (group.blocks() > 1) group.sync();
  }
  if (draws) id = draw(group, tokens, softmax, asked.noise, kept);
  if (group.block() == 0 && threadIdx.x < 2) {
    call.write(row, static_cast<int>(threadIdx.x), asked,
               {id, has_distribution, best, second, totals.raw, kept});
  }
}

template <bool Vector, bool Clustered>
__global__ void __launch_bounds__(kThreads) sample_rows(const __grid_constant__ Call call, int blocks) {
  __shared__ BlockMemory memory;
  ptx::allow_next_kernel();
  sample_as_group<Vector, Clustered>(call, blocks, memory);
}

template <bool Clustered>
void launch_rows(const Sample& op, int blocks, Stream stream) {
  const Call call(op);
  const Grid grid{.blocks = dim3(call.logits.rows * blocks),
                  .threads = dim3(kThreads),
                  .cluster = static_cast<unsigned>(blocks)};
  if (whole_aligned_vecs(call.logits.columns, call.logits)) {
    launch_kernel<sample_rows<true, Clustered>>(grid, stream, call, blocks);
  } else {
    launch_kernel<sample_rows<false, Clustered>>(grid, stream, call, blocks);
  }
}

extern template void launch_rows<true>(const Sample&, int, Stream);

}  // namespace samebits::sampling
