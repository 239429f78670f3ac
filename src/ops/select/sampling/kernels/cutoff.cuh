// The search for where top-k or top-p cuts a row. Each pass tallies an interval of keys into bins, and the
// bin in which the goal is reached becomes the next interval.
#pragma once

#include <cstdint>

#include "ops/select/sampling/kernels/tokens.cuh"

namespace samebits::sampling {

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

class CutoffSearch {
  static constexpr int kBinBits = 8;
  static constexpr int kBins = 1 << kBinBits;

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

}  // namespace samebits::sampling
