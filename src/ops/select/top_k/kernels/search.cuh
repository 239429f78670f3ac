// The search for a row's k-th rank. Each pass counts the ranks of an interval into bins, and the bin that
// holds the k-th becomes the next interval. No score is copied, so there is no buffer that could overflow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "numerics/rank.hpp"
#include "ops/select/top_k/kernels/writer.cuh"
#include "ptx/barrier.cuh"

namespace samebits::top_k {

inline constexpr int kBinBits = 8;
inline constexpr int kBins = 1 << kBinBits;
inline constexpr int kMaxClusterBlocks = 8;
inline constexpr Rank kAbsent = 0;  // The rank of a place past the row's length. No interval holds it.

// The ranks from `low` to `low + span`, among which the k-th lies.
struct alignas(16) Interval {
  Rank low;
  Rank span;
  int shift;             // A bin is 2^shift ranks wide, except that the last takes all that remain.
  std::uint32_t places;  // k, less the scores above the interval.
  AboveAndTied before;   // In the cluster's earlier blocks; "tied" means inside the interval.
  int passes;            // So far.
  int is_final;          // Its scores are all equal, or all chosen. As a bool it would leave padding to copy.

  // Leading bits would spend a pass on the exponent. So the first bins cover four octaves around the best of
  // a sample. A bad guess only costs passes.
  static __device__ __forceinline__ Interval guess(Rank sampled, int chosen) {
    constexpr int kOctaveBits = 23;
    constexpr Rank kReachBelow = 3 << kOctaveBits;
    const Rank low = sampled > kReachBelow ? sampled - kReachBelow : kAbsent + 1;
    return {low, ~low, kOctaveBits + 2 - kBinBits, static_cast<std::uint32_t>(chosen)};
  }

  // To a bin, given how many of the interval's scores are above it and in it. Bin -1 is all that lies below
  // the first guess, and has not been counted.
  __device__ __forceinline__ void narrow_to(int bin, AboveAndTied counts) {
    if (bin < 0) {
      span = low - 1 - (kAbsent + 1);
      low = kAbsent + 1;
    } else {
      const Rank start = static_cast<Rank>(bin) << shift;
      low += start;
      span = bin == kBins - 1 ? span - start : min(span - start, (1U << shift) - 1);
    }
    shift = max(32 - __clz(static_cast<int>(span)) - kBinBits, 0);
    places -= counts.above;
    ++passes;
    is_final = bin >= 0 && (span == 0 || counts.tied == places);
  }
};

// The shared memory of a block's search. Its first warp does all but the counting, with 8 bins in each lane.
template <bool Clustered>
class Search {
 public:
  // For the whole cluster or block.
  __device__ __forceinline__ void prepare() {
    if (threadIdx.x < kWarpLanes) clear_counts();
    if constexpr (Clustered) {
      if (threadIdx.x == 0) {
        for (Inbox& inbox : inboxes_) inbox.landed.init(1);
        ptx::publish_barriers();
      }
      __syncwarp();
      ptx::cluster_arrive();
      ptx::cluster_wait();
    }
    __syncthreads();
  }

  // A rank outside the interval goes to the lane's spare bin, since a conditional increment becomes a branch.
  __device__ __forceinline__ void count(const Interval& interval, Rank rank) {
    const Rank offset = rank - interval.low;
    const unsigned bin = min(offset >> interval.shift, kBins - 1U);
    atomicAdd(&counts_[offset <= interval.span ? bin : kBins + threadIdx.x % kWarpLanes], 1);
  }

  // For all threads of the cluster's first `blocks` blocks, when they have counted.
  __device__ __forceinline__ Interval finish_pass(Interval interval, int block, int blocks) {
    __syncthreads();
    if (threadIdx.x < kWarpLanes) {
      LaneBins at_least = take_counts();
      if constexpr (Clustered) {
        // Two inboxes are enough: nobody can send pass p + 2 before all have sent p + 1, and so have read p.
        Inbox& inbox = inboxes_[interval.passes & 1];
        if (blocks > 1) at_least = inbox.sum_over_blocks(at_least, interval.passes >> 1 & 1, block, blocks);
        const int bin = narrow(interval, at_least);
        if (blocks > 1) inbox.count_earlier_blocks(interval.before, bin, block);
      } else {
        narrow(interval, at_least);
      }
      if (threadIdx.x == 0) narrowed_ = interval;
    }
    __syncthreads();
    return narrowed_;
  }

 private:
  static constexpr int kLaneBins = kBins / kWarpLanes;
  static constexpr int kLaneQuads = kLaneBins / 4;

  struct alignas(16) LaneBins {
    std::uint32_t of[kLaneBins];
  };

  // For each block and bin, how many scores are in that bin or a higher one.
  struct Inbox {
    alignas(16) std::uint32_t quads[kMaxClusterBlocks][kLaneQuads][kWarpLanes][4];
    ptx::Barrier landed;

    // Every block waits for all that is sent to it, so none ends while it is still a target.
    __device__ __forceinline__ LaneBins sum_over_blocks(const LaneBins& mine, int parity, int block,
                                                        int blocks) {
      const unsigned lane = threadIdx.x;
      if (lane == 0) landed.arrive_expecting(blocks * sizeof(quads[0]));
#pragma unroll 1
      for (int target = 0; target < blocks; ++target) {
#pragma unroll
        for (int quad = 0; quad < kLaneQuads; ++quad) {
          const auto word = [&](int i) { return float_from_bits(mine.of[4 * quad + i]); };
          ptx::send_to_block(ptx::cluster_address(quads[block][quad][lane], target),
                             {word(0), word(1), word(2), word(3)}, ptx::cluster_address(&landed, target));
        }
      }
      landed.wait(parity);
      LaneBins sums{};
#pragma unroll
      for (int source = 0; source < kMaxClusterBlocks; ++source) {
#pragma unroll
        for (int quad = 0; quad < kLaneQuads; ++quad) {
          const uint4 sent =
              source < blocks ? *reinterpret_cast<const uint4*>(quads[source][quad][lane]) : uint4{};
          sums.of[4 * quad] += sent.x;
          sums.of[4 * quad + 1] += sent.y;
          sums.of[4 * quad + 2] += sent.z;
          sums.of[4 * quad + 3] += sent.w;
        }
      }
      return sums;
    }

    __device__ __forceinline__ void count_earlier_blocks(AboveAndTied& before, int bin, int block) const {
      const auto at_least = [&](unsigned index) {
        const bool counts = static_cast<int>(threadIdx.x) < block && index < kBins;
        return __reduce_add_sync(
            kAllLanes, counts ? quads[threadIdx.x][index % kLaneBins / 4][index / kLaneBins][index % 4] : 0);
      };
      const std::uint32_t above = at_least(bin + 1);
      before = {before.above + above, at_least(bin) - above};  // After bin -1 another pass replaces `tied`.
    }
  };

  __device__ __forceinline__ LaneBins& lane_counts() {
    return reinterpret_cast<LaneBins*>(counts_)[threadIdx.x];
  }
  __device__ __forceinline__ void clear_counts() { lane_counts() = {}; }

  // For each bin, how many of the block's scores are in it or a higher one.
  __device__ __forceinline__ LaneBins take_counts() {
    LaneBins bins = lane_counts();
    clear_counts();
#pragma unroll
    for (int i = kLaneBins - 2; i >= 0; --i) bins.of[i] += bins.of[i + 1];
    const std::uint32_t in_higher_lanes =
        __reduce_add_sync(kAllLanes, bins.of[0]) - sum_through_lane(bins.of[0]);
#pragma unroll
    for (std::uint32_t& sum : bins.of) sum += in_higher_lanes;
    return bins;
  }

  // Returns the bin that it narrowed to: the highest that has enough scores in it and above it.
  static __device__ __forceinline__ int narrow(Interval& interval, const LaneBins& at_least) {
    int enough = 0;
    std::uint32_t above = 0;
    std::uint32_t through = UINT32_MAX;
#pragma unroll
    for (const std::uint32_t sum : at_least.of) {
      const bool is_enough = sum >= interval.places;
      enough += is_enough ? 1 : 0;
      through = is_enough ? sum : through;
      above = max(above, is_enough ? 0 : sum);
    }
    const int bin = __reduce_add_sync(kAllLanes, enough) - 1;
    above = __reduce_max_sync(kAllLanes, above);
    interval.narrow_to(bin, {above, __reduce_min_sync(kAllLanes, through) - above});
    return bin;
  }

  alignas(16) std::uint32_t counts_[kBins + kWarpLanes];
  Interval narrowed_;
  std::conditional_t<Clustered, Inbox, std::byte> inboxes_[2];
};

}  // namespace samebits::top_k
