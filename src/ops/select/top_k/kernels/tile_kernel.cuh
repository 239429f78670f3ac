// Top-k with the row in registers. Each pass counts the ranks of an interval into bins, and the bin that
// holds the k-th becomes the next interval. No score is copied, so there is no buffer that could overflow.
//
//   a row:  | block 0's tile | block 1's tile | ...      a thread holds 8 or 16 consecutive scores
//
// The row's length decides on the device how many of a cluster's blocks take part, and whether each must walk
// several tiles in every pass.
//
// Shared memory: [bins] [the next interval] [two inboxes of all blocks' counts] [the writer's counts].
// Barriers: two __syncthreads() in each pass, between which the first warp sends its counts to all blocks
// and waits for an inbox's `landed`; then one for each tile that is written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/launch.cuh"
#include "numerics/rank.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/select/top_k/kernels/writer.cuh"
#include "ops/select/top_k/op.hpp"
#include "ptx/barrier.cuh"
#include "ptx/dependent_launch.cuh"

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

// The consecutive scores of a tile that one thread holds in registers, as ranks.
template <int Scores>
class Run {
 public:
  static_assert(Scores % kVecSize == 0 && Scores <= 32,
                "a run is whole vectors, and has a bit in a word for each score");

  // Starts the loads from index `first` on. They stay inside the row's width, but may pass its length.
  __device__ __forceinline__ void fetch(const Call& call, unsigned row, int first) {
    first_ = first;
    const std::byte* scores = call.scores.row(row);
    const bool is_whole_and_aligned =
        first + Scores <= call.width && reinterpret_cast<std::uintptr_t>(scores) % sizeof(uint4) == 0;
    const auto load = [&]<bool Vector>(std::bool_constant<Vector>) {
#pragma unroll
      for (int i = 0; i < kVecs; ++i)
        vecs_[i] = load_raw<Vector>(scores, call.scores.dtype, first + i * kVecSize, call.width);
    };
    is_whole_and_aligned ? load(std::true_type{}) : load(std::false_type{});
  }

  // Replaces the fetched scores by their ranks. From here on, the run must start before the row's length.
  __device__ __forceinline__ void rank(DType dtype, int length) {
#pragma unroll
    for (RawVec8& vec : vecs_) {
      const Vec8 scores = widen(vec, dtype);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) vec.words[i] = rank_of(scores[i]);
    }
    if (first_ + Scores <= length) return;
#pragma unroll
    for (int i = 1; i < Scores; ++i) {
      if (first_ + i >= length) at(i) = kAbsent;
    }
  }

  [[nodiscard]] __device__ __forceinline__ int first() const { return first_; }

  template <bool Clustered>
  __device__ __forceinline__ void count(const Interval& interval, Search<Clustered>& search) {
#pragma unroll
    for (int i = 0; i < Scores; ++i) search.count(interval, at(i));
  }

  __device__ __forceinline__ AboveAndTied masks(const Interval& interval) {
    std::uint32_t above = 0;
    std::uint32_t at_least = 0;
#pragma unroll
    for (int i = 0; i < Scores; ++i) {
      if (at(i) > interval.low + interval.span) above |= 1U << i;
      if (at(i) >= interval.low) at_least |= 1U << i;
    }
    return {above, at_least ^ above};
  }

 private:
  static constexpr int kVecs = Scores / kVecSize;

  __device__ __forceinline__ Rank& at(int i) { return vecs_[i / kVecSize].words[i % kVecSize]; }

  RawVec8 vecs_[kVecs];
  int first_ = -1;
};

inline constexpr int kMaxTileThreads = 1024;

// Both are powers of two, so that the kernel divides by shifting.
struct Partition {
  int log2_blocks;
  int log2_tile;  // The block's threads, times the scores of each.
};

template <int Scores, bool Clustered>
__global__ void __launch_bounds__(kMaxTileThreads) choose_in_tiles(Call call, Partition partition) {
  __shared__ Search<Clustered> search;
  __shared__ Writer::WarpCounts of_warps;
  if (!Clustered) partition.log2_blocks = 0;  // It is so already, but now the compiler knows it.
  const int thread = static_cast<int>(threadIdx.x);
  const unsigned row = blockIdx.x >> partition.log2_blocks;
  const int block = static_cast<int>(blockIdx.x - (row << partition.log2_blocks));
  ptx::allow_next_kernel();
  search.prepare();
  ptx::wait_for_prior_kernels();

  // The first block's loads do not wait for the length. Those of the others do, or short rows would cost as
  // much traffic as long ones.
  Run<Scores> run;
  const int own_first = (block << partition.log2_tile) + thread * Scores;
  if (own_first < (block == 0 ? call.width : call.length(row))) run.fetch(call, row, own_first);
  const int length = call.length(row);
  if (length <= call.chosen) {
    if (block == 0) call.choose_all(row, length, thread, static_cast<int>(blockDim.x));
    return;
  }

  const int tiles = ((length - 1) >> partition.log2_tile) + 1;
  const int blocks = min(tiles, 1 << partition.log2_blocks);
  if (block >= blocks) return;
  const int share = (((tiles - 1) >> partition.log2_blocks) + 1) << partition.log2_tile;
  const int end = min((block + 1) * share, length);
  const Rank sample = call.rank(row, max(call.chosen - thread % kWarpLanes, 0));
  if (own_first < length) run.rank(call.scores.dtype, length);
  // Calls body(first, is_live) for the thread's run in each of the block's tiles.
  const auto for_each_tile = [&](const auto& body) {
#pragma unroll 1
    for (int tile = block * share; tile < end; tile += 1 << partition.log2_tile) {
      const int first = tile + thread * Scores;
      if (first < length && first != run.first()) {
        run.fetch(call, row, first);
        run.rank(call.scores.dtype, length);
      }
      body(first, first < length);
    }
  };

  Interval interval = Interval::guess(__reduce_max_sync(kAllLanes, sample), call.chosen);
#pragma unroll 1
  while (interval.is_final == 0) {
    for_each_tile([&](int /*first*/, bool is_live) {
      if (is_live) run.count(interval, search);
    });
    interval = search.finish_pass(interval, block, blocks);
  }

  Writer writer(call.indices.row<std::int32_t>(row), interval.places, interval.before, of_warps);
  for_each_tile([&](int first, bool is_live) {
    writer.write_tile(first, is_live ? run.masks(interval) : AboveAndTied{});
  });
}

template <int Scores, bool Clustered>
void launch_tiles(const TopK& op, Partition partition, Stream stream) {
  const unsigned blocks = 1U << partition.log2_blocks;
  launch_kernel<choose_in_tiles<Scores, Clustered>>({.blocks = dim3(op.scores.shape[0] * blocks),
                                                     .threads = dim3((1U << partition.log2_tile) / Scores),
                                                     .cluster = blocks},
                                                    stream, call_of(op), partition);
}

extern template void launch_tiles<8, true>(const TopK&, Partition, Stream);
extern template void launch_tiles<16, true>(const TopK&, Partition, Stream);

}  // namespace samebits::top_k
