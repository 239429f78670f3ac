// Sparse attention of a few rows. A block takes one whole segment of a list at once, for up to 16 queries, so
// that its two tiles pass through each step together.
//
//   8 warps each copy, score and weigh 16 keys --> each sums 32 columns
//
// Shared memory: [queries, and then weights] [keys] [values] [each warp's top scores].
// Barriers: the block meets once the queries have landed, once it has scored, and once it has weighed.
#include "ops/attention/sparse/kernels/list_kernel.cuh"

namespace samebits::sparse {
namespace {

using attention::kAllLanes;
using attention::kChunkBytes;
using attention::kStep;
using attention::kWarpQueries;
using attention::kWarpSize;

constexpr int kHeadSize = 256;
constexpr int kKeys = attention::kShortestSegment;
constexpr int kWarps = kKeys / kStep;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileWarps = attention::kTileKeys / kStep;
constexpr int kHeadSteps = kHeadSize / kStep;
constexpr int kHeadChunks = kHeadSize * 2 / kChunkBytes;
constexpr int kKeyLanes = 8;  // That copy one key.
constexpr int kLaneKeys = kStep * kKeyLanes / kWarpSize;
static_assert(kWarps == 2 * kTileWarps, "a segment is two tiles");

struct WarpColumns {
  static constexpr int kSliceColumns = kHeadSize / kWarps;
};
using Sums = attention::Sums<WarpColumns>;

struct Memory {
  union {
    attention::SwizzledHeads<kWarpQueries, kHeadChunks> q;
    uint4 weights[kWarps][kWarpSize];
  };
  attention::SwizzledHeads<kKeys, kHeadChunks> k;
  attention::SwizzledHeads<kKeys, kHeadChunks> v;
  float2 top_scores[kWarps][kWarpQueries / 2];
};

// Of the thread's two queries, after each tile.
struct Levels {
  float first[2];
  float second[2];
};

// The grid is [bundles, segments].
template <class Half>
class SegmentBlock {
 public:
  __device__ SegmentBlock(const Job& job, Memory& memory)
      : job_(job), memory_(memory), bundle_(job, static_cast<int>(blockIdx.x)) {}

  __device__ __forceinline__ void run() {
    const Queries& queries = job_.queries;
    const Partials& partials = job_.partials;
    const int head = bundle_.kv_head * queries.group + bundle_.first_query + lane_ / 4;
    const auto segment = static_cast<int>(blockIdx.y);
    const int first_place = segment * kKeys + warp_ * kStep;
    const int* slots = ptx::hoisted(queries.slots.row<const int>(bundle_.row) + first_place);
    float* own_weights = ptx::hoisted(partials.weights.at(bundle_.row, head, segment));
    float* own_values = ptx::hoisted(partials.values.at(bundle_.row, head, segment) +
                                     (warp_ * WarpColumns::kSliceColumns + lane_ % 4 * 2));
    ptx::warm_parameter(job_);
    ptx::wait_for_prior_kernels();
    ptx::allow_next_kernel();

    const unsigned keys = fetch(slots, queries.end_of(bundle_.row) - first_place);
    ptx::wait_for_copy_groups<2>();
    const bool has_keys = __syncthreads_or(keys != 0) != 0;
    float scores[2][4] = {};
    score(keys, scores);
    const Levels levels = weigh(scores);
    ptx::wait_for_all_copies();
    __syncthreads();
    const Sums sums = accumulate(levels);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (bundle_.first_query + lane_ / 4 + 8 * which >= queries.group) break;
      const float level = has_keys ? levels.second[which] : kNoKeys;
      if (warp_ == 0 && lane_ % 4 == 0) {
        *reinterpret_cast<float2*>(own_weights + partials.weights.offset(8 * which, 0)) = {
            level, stored_sum(sums.weight[2 * which], level)};
      }
#pragma unroll
      for (int piece = 0; piece < Sums::kPieces; ++piece) {
        const float* pair = &sums.value[piece][2 * which];
        *reinterpret_cast<float2*>(own_values + partials.values.offset(8 * which, 0) + piece * 8) = {
            stored_sum(pair[0], level), stored_sum(pair[1], level)};
      }
    }
  }

 private:
  // Starts three groups of copies: queries, keys and values. Holes become zeros, as do the warp's places from
  // `places` on. Returns a bit for each of its keys that is no hole.
  [[nodiscard]] __device__ __forceinline__ unsigned fetch(const int* slots, int places) const {
    const Queries& queries = job_.queries;
    const attention::Cache& cache = queries.cache;
    const auto slot_at = [&](int key) { return key < places ? slots[key] : -1; };
    const auto key_of = [&](int i) { return i * (kStep / kLaneKeys) + lane_ / kKeyLanes; };
    const int noted_slot = slot_at(lane_ % kStep);
    int own_slots[kLaneKeys];
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) own_slots[i] = slot_at(key_of(i));

      // Places past the group's last query repeat it. Their results are dropped.
#pragma unroll
    for (int first = 0; first < kWarpQueries; first += kWarps) {
      const int head =
          bundle_.kv_head * queries.group + min(bundle_.first_query + first + warp_, queries.group - 1);
      ptx::copy_16_async(memory_.q.at(first, warp_, lane_),
                         queries.q.at(bundle_.row, head) + lane_ * kChunkBytes, kChunkBytes);
    }
    ptx::commit_copies();
    const auto copy = [&](attention::SwizzledHeads<kKeys, kHeadChunks>& tile, const attention::Pages& pages) {
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        const bool present = cache.has_slot(own_slots[i]);
        const std::byte* source = queries.head_at(pages, present ? own_slots[i] : 0, bundle_.kv_head) +
                                  lane_ % kKeyLanes * kChunkBytes;
        uint4* target = tile.at(warp_ * kStep, key_of(i), lane_ % kKeyLanes);
#pragma unroll
        for (int chunk = 0; chunk < kHeadChunks; chunk += kKeyLanes)
          ptx::copy_16_async(target + chunk, source + chunk * kChunkBytes, present ? kChunkBytes : 0,
                             ptx::Eviction::first);
      }
      ptx::commit_copies();
    };
    copy(memory_.k, cache.k);
    copy(memory_.v, cache.v);
    return __ballot_sync(kAllLanes, cache.has_slot(noted_slot));
  }

  __device__ __forceinline__ void score(unsigned keys, float (&scores)[2][4]) const {
    ptx::Matrices q[kHeadSteps];  // While the keys are on their way.
#pragma unroll
    for (int step = 0; step < kHeadSteps; ++step)
      q[step] = ptx::load_matrices(memory_.q.at_step(0, lane_ % 16, step, lane_ / 16));
    ptx::wait_for_copy_groups<1>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kHeadSteps; ++step) {
      const ptx::Matrices k = ptx::load_matrices(
          memory_.k.at_step(warp_ * kStep, lane_ % 8 + lane_ / 16 * 8, step, lane_ / 8 % 2));
      ptx::mma_16x8x16<Half>(scores[0], q[step], k.pairs[0], k.pairs[1]);
      ptx::mma_16x8x16<Half>(scores[1], q[step], k.pairs[2], k.pairs[3]);
    }
    attention::hide_holes(keys, scores);
  }

  // A tile of holes leaves the level alone and weighs nothing, so it needs no skipping.
  __device__ __forceinline__ Levels weigh(const float (&scores)[2][4]) const {
    const float2 own_top = attention::top_in_warp(scores);
    if (lane_ % 4 == 0) memory_.top_scores[warp_][lane_ / 4] = own_top;
    __syncthreads();

    const float to_logit = attention::logit_scale(job_.queries.scale);
    const auto level_after = [&](int tile, const float(&before)[2], float(&after)[2]) {
      float2 top = memory_.top_scores[tile * kTileWarps][lane_ / 4];
#pragma unroll
      for (int warp = 1; warp < kTileWarps; ++warp)
        top = attention::larger(top, memory_.top_scores[tile * kTileWarps + warp][lane_ / 4]);
      after[0] = attention::next_level(before[0], top.x, to_logit);
      after[1] = attention::next_level(before[1], top.y, to_logit);
    };
    Levels levels;
    level_after(0, {attention::kEmptyLevel, attention::kEmptyLevel}, levels.first);
    level_after(1, levels.first, levels.second);
    std::uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const attention::Weigher<Half> weigher(warp_ < kTileWarps ? levels.first[i % 2] : levels.second[i % 2],
                                             to_logit);
      const float* pair = &scores[i / 2][i % 2 * 2];
      pairs[i] = narrow_pair<Half>(weigher(pair[0]), weigher(pair[1]));
    }
    memory_.weights[warp_][lane_] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    return levels;
  }

  [[nodiscard]] __device__ __forceinline__ Sums accumulate(const Levels& levels) const {
    constexpr int kColumnSteps = WarpColumns::kSliceColumns / kStep;
    Sums sums{.level = {levels.first[0], levels.first[1]}};
#pragma unroll
    for (int keys = 0; keys < kWarps; ++keys) {
      if (keys == kTileWarps) sums.raise_to(levels.second);
      const uint4 pairs = memory_.weights[keys][lane_];
      const ptx::Matrices weights{{pairs.x, pairs.y, pairs.z, pairs.w}};
      ptx::mma_16x8x16<Half>(sums.weight, weights, attention::kOnes<Half>, attention::kOnes<Half>);
#pragma unroll
      for (int step = 0; step < kColumnSteps; ++step) {
        const ptx::Matrices v = ptx::load_matrices_transposed(
            memory_.v.at_step(keys * kStep, lane_ % 16, warp_ * kColumnSteps + step, lane_ / 16));
        ptx::mma_16x8x16<Half>(sums.value[2 * step], weights, v.pairs[0], v.pairs[1]);
        ptx::mma_16x8x16<Half>(sums.value[2 * step + 1], weights, v.pairs[2], v.pairs[3]);
      }
    }
    return sums;
  }

  const Job& job_;
  Memory& memory_;
  Bundle bundle_;
  int warp_ = static_cast<int>(threadIdx.x / kWarpSize);
  int lane_ = static_cast<int>(threadIdx.x % kWarpSize);
};

template <class Half>
__global__ void __launch_bounds__(kThreads, 1) attend_to_segments(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) std::byte attention_memory[];
  SegmentBlock<Half>(job, *reinterpret_cast<Memory*>(attention_memory)).run();
}

}  // namespace

bool fits_segments(const SparseAttention& op) {
  return op.out.shape[2] == kHeadSize && !attention::is_fp8(op.queries.k_cache) &&
         op.queries.slots.shape[1] <= attention::first_band_end(kHeadSize);
}

void split_by_segment(const SparseAttention& op, const Launch& launch) {
  launch_split(op, launch, [&](const Job& job) {
    const Grid grid{dim3(job.blocks(), job.partials.segments), kThreads, sizeof(Memory)};
    op.queries.q.dtype == DType::bf16 ? launch_kernel<attend_to_segments<Bf16>>(grid, launch.stream, job)
                                      : launch_kernel<attend_to_segments<F16>>(grid, launch.stream, job);
  });
}

}  // namespace samebits::sparse
