// A multiplying warpgroup of the wgmma kernel. While the tensor cores add one tile's values to its sums, it
// turns the next tile's scores into weights.
//
// A thread holds two queries, and element i of a fragment belongs to query i / 2 % 2.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention/kernels/fragments.cuh"
#include "ops/attention/paged/kernels/prefill_block.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/registers.cuh"
#include "ptx/wgmma_halves.cuh"

namespace samebits::attention::prefill {

// The two warpgroups alternate, the first one first. Each waits at its own numbered barrier, where the other
// arrives.
struct Turns {
  bool enabled;
  int warpgroup;

  __device__ __forceinline__ void open() const {
    if (warpgroup == 1) pass();
  }
  __device__ __forceinline__ void take() const {
    if (enabled) ptx::sync_numbered<kMathThreads>(1 + warpgroup);
  }
  __device__ __forceinline__ void pass() const {
    if (enabled) ptx::arrive_numbered<kMathThreads>(2 - warpgroup);
  }
  // The last turn that was passed.
  __device__ __forceinline__ void close() const {
    if (warpgroup == 0) take();
  }
};

template <class Half, int HeadSize>
class Multiplier {
 public:
  __device__ Multiplier(const Params& p, Memory<HeadSize>& memory, int warpgroup)
      : p_(p), memory_(memory), turns_{p.in_turns, warpgroup} {}

  __device__ __forceinline__ void run() {
    turns_.open();
    int round = next_round(-1);
    request_queries(round);
#pragma unroll 1
    while (round < p_.rounds.value) {
      const Work& work = memory_.work[round];
      take_queries(work);
      round = next_round(round);
      request_queries(round);
      reset();
      // The shuffle tells the compiler that this is the same in all lanes.
      const int tiles = __shfl_sync(kAllLanes, ceil_div(work.keys, kTileKeys), 0);
      if (tiles > 0) walk(tiles);
      store(work);
    }
    turns_.close();
  }

 private:
  using Shape = WgmmaShape<HeadSize>;
  using Values = ptx::Fragment<kWarpgroupColumns>;
  using Scores = ptx::Fragment<kTileKeys>;
  static constexpr int kHeadSteps = kWarpgroupColumns / kStep;  // With queries in registers.
  static constexpr int kKeySteps = kTileKeys / kStep;
  static constexpr int kQueriesBarrier = 3;  // After those of Turns.

  struct Query {
    int row;  // Counted from the request's first.
    int head;
    bool live;  // Places past the request's last query repeat it. Their results are dropped.
  };

  [[nodiscard]] __device__ __forceinline__ int next_round(int round) const {
    do {
      ++round;
    } while (round < p_.rounds.value && memory_.work[round].kv_head < 0);
    return __shfl_sync(kAllLanes, round, 0);
  }

  __device__ __forceinline__ void reset() {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      level_[which] = total_level_[which] = kEmptyLevel;
      total_weight_[which] = 0;
    }
#pragma unroll
    for (float& total : totals_) total = 0;
    // Otherwise the last walk's would count as in use while its heads are stored.
    scores_ = {};
    values_ = {};
    weight_ = {};
#pragma unroll
    for (ptx::Matrices& weights : weights_) weights = {};
  }

  __device__ __forceinline__ void walk(int tiles) {
    memory_.k_ring.wait_until_full(first_tile_);
    take_turn();
    start_scores(0);
    turns_.pass();
    const int whole_tiles = __reduce_min_sync(kAllLanes, max(min(lengths_[0], lengths_[1]), 0)) / kTileKeys;
    ptx::wgmma_wait<0>();
    weigh(0, whole_tiles, level_);
    memory_.v_ring.wait_until_full(first_tile_);
    narrow_weights();

    int segment = 0;
    int next_segment_tile = kShortestSegment / kTileKeys;
    bool sums_started = false;
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      memory_.k_ring.wait_until_full(first_tile_ + tile);
      take_turn();
      start_scores(tile);
      start_sums(tile - 1, sums_started);
      turns_.pass();

      sums_started = tile != next_segment_tile;
      float level[2] = {sums_started ? level_[0] : kEmptyLevel, sums_started ? level_[1] : kEmptyLevel};
      ptx::wgmma_wait<1>();
      const bool has_risen = weigh(tile, whole_tiles, level);
      // Not needed until the next turn. But without this loop between them, ptxas waits for the sums before
      // it weighs.
      memory_.v_ring.wait_until_full(first_tile_ + tile);
      finish_sums(tile - 1);
      if (!sums_started) {
        merge_segment();
        next_segment_tile = segment_start(++segment + 1, HeadSize) / kTileKeys;
      } else if (has_risen) {
        raise_sums(level);
      }
      level_[0] = level[0];
      level_[1] = level[1];
      narrow_weights();
    }

    take_turn();
    start_sums(tiles - 1, sums_started);
    turns_.pass();
    finish_sums(tiles - 1);
    merge_segment();
    first_tile_ += tiles;
    ++walks_;
  }

  __device__ __forceinline__ void take_turn() {
    ptx::pin(q_);
    ptx::pin(weights_);
    scores_.pin();
    values_.pin();
    weight_.pin();
    turns_.take();
    ptx::wgmma_fence();
  }

  __device__ __forceinline__ void start_scores(unsigned tile) {
    const ptx::SwizzledRows k =
        ptx::SwizzledRows::at(memory_.k) + (first_tile_ + tile) % Shape::kStages * Shape::kTileBytes;
#pragma unroll
    for (int step = 0; step < kHeadSteps; ++step) {
      ptx::wgmma_half_step<Half>(scores_, q_[step],
                                 k + (step / 4 * kPanelBytes + step % 4 * ptx::kWgmmaStepBytes), step > 0);
    }
    if constexpr (Shape::kSharesQueries) {
#pragma unroll
      for (int panel = 0; panel < kWarpgroupPanels; ++panel) {
        ptx::wgmma_k_block<Half>(scores_, ptx::SwizzledRows::at(memory_.q).skip_rows(panel * ptx::kWgmmaRows),
                                 k + (kWarpgroupPanels + panel) * kPanelBytes, true);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void start_sums(unsigned tile, bool keep) {
    const ptx::SwizzledRows v = ptx::SwizzledRows::at(memory_.v) +
                                (first_tile_ + tile) % Shape::kStages * Shape::kTileBytes +
                                column_part() * kWarpgroupPanels * kPanelBytes;
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      ptx::wgmma_half_step<Half>(weight_, weights_[step], ptx::SwizzledRows::at(memory_.ones),
                                 keep || step > 0);
      ptx::wgmma_half_step<Half>(values_, weights_[step],
                                 ptx::TransposedRows<kPanelBytes>{v.skip_rows(step * kStep)},
                                 keep || step > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_sums(int tile) {
    ptx::wgmma_wait<0>();
    values_.pin();
    weight_.pin();
    ptx::pin(weights_);
    memory_.v_ring.release(first_tile_ + tile);
  }

  // Replaces finished scores with their f32 weights, and moves `level` past the tile. Returns whether any of
  // the warp's may have risen.
  __device__ __forceinline__ bool weigh(int tile, int whole_tiles, float (&level)[2]) {
    scores_.pin();
    memory_.k_ring.release(first_tile_ + tile);
    float* scores = scores_.values;
    if (tile >= whole_tiles) {
      const int first_key = tile * kTileKeys + first_column();
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        if (i / 4 * 8 + i % 2 >= lengths_[i / 2 % 2] - first_key) scores[i] = -INFINITY;
      }
    }
    const float to_logit = logit_scale(p_.call.scale);
    const float tops[2] = {own_top_score(scores_.values, 0), own_top_score(scores_.values, 1)};
    // Most tiles raise no level, and a vote is quicker than finding each query's top.
    const bool rises = __any_sync(
        kAllLanes, !keeps_level(level[0], tops[0], to_logit) || !keeps_level(level[1], tops[1], to_logit));
    if (rises) {
#pragma unroll
      for (int which = 0; which < 2; ++which)
        level[which] = next_level(level[which], top_of_query(tops[which]), to_logit);
    }
    const Weigher<Half> weighers[2] = {{level[0], to_logit}, {level[1], to_logit}};
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores[i] = weighers[i / 2 % 2](scores[i]);
    scores_.pin();
    return rises;
  }

  // Sixteen columns of a fragment have the layout of one left operand.
  __device__ __forceinline__ void narrow_weights() {
#pragma unroll
    for (int i = 0; i < Scores::kSize / 2; ++i)
      weights_[i / 4].pairs[i % 4] = narrow_pair<Half>(scores_.values[2 * i], scores_.values[2 * i + 1]);
  }

  __device__ __forceinline__ void raise_sums(const float (&level)[2]) {
    const float factor[2] = {level_factor(level_[0], level[0]), level_factor(level_[1], level[1])};
    scale_queries(values_.values, factor);
    scale_queries(weight_.values, factor);
  }

  __device__ __forceinline__ void merge_segment() {
    float factor[2];
    float part_factor[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float merged = fmaxf(total_level_[which], level_[which]);
      factor[which] = level_factor(total_level_[which], merged);
      part_factor[which] = level_factor(level_[which], merged);
      total_level_[which] = merged;
      total_weight_[which] =
          merge(total_weight_[which], factor[which], weight_.values[2 * which], part_factor[which]);
    }
    // After a few segments, the total's level seldom rises.
    if (__any_sync(kAllLanes, factor[0] != 1.0F || factor[1] != 1.0F)) {
#pragma unroll
      for (int i = 0; i < Values::kSize; ++i) totals_[i] *= factor[i / 2 % 2];
    }
#pragma unroll
    for (int i = 0; i < Values::kSize; ++i)
      totals_[i] = merge(totals_[i], 1.0F, values_.values[i], part_factor[i / 2 % 2]);
  }

  // The first of the thread's two neighbouring columns in each eight.
  [[nodiscard]] static __device__ int first_column() { return static_cast<int>(threadIdx.x % 4 * 2); }

  // Which kWarpgroupColumns of the head this warpgroup sums.
  [[nodiscard]] __device__ int column_part() const { return Shape::kSharesQueries ? turns_.warpgroup : 0; }

  // Otherwise addresses would be worked out before a walk, and take registers from it.
  [[nodiscard]] static __device__ int own_thread() {
    return static_cast<int>(ptx::computed_once(threadIdx.x));
  }

  // Among the block's queries.
  [[nodiscard]] static __device__ int first_place(int thread) {
    return (Shape::kSharesQueries ? thread % ptx::kWarpgroupThreads : thread) / kWarpSize * kWarpQueries;
  }
  [[nodiscard]] static __device__ int own_place(int thread, int which) {
    return first_place(thread) + thread % kWarpSize / 4 + 8 * which;
  }

  [[nodiscard]] __device__ __forceinline__ Query locate(const Work& work, int place) const {
    const int query = min(work.first_query + place, work.request.rows * p_.group.value - 1);
    const int row = p_.group.divide(query);
    return {row, (work.kv_head - row) * p_.group.value + query, work.first_query + place == query};
  }

  // Calls visit(chunk in `staged`, its address in `heads`, whether it is live) for all of the warp's queries.
  template <class Staged, class Visit>
  __device__ __forceinline__ void for_each_chunk(const Work& work, const Heads& heads, Staged& staged,
                                                 const Visit& visit) const {
    constexpr int kLanesInHead = 8;
    const int thread = own_thread();
    const int lane = thread % kWarpSize;
#pragma unroll
    for (int first = 0; first < kWarpQueries; first += kWarpSize / kLanesInHead) {
      const int own = first + lane / kLanesInHead;
      const Query query = locate(work, first_place(thread) + own);
      std::byte* head = heads.at(work.request.first_row + query.row, query.head);
#pragma unroll
      for (int chunk = lane % kLanesInHead, i = 0; i < 2; ++i, chunk += kLanesInHead)
        visit(staged[thread / kWarpSize].at(0, own, chunk), head + chunk * kChunkBytes, query.live);
    }
  }

  // They land during the walk before.
  __device__ __forceinline__ void request_queries(int round) const {
    if constexpr (!Shape::kSharesQueries) {
      if (round >= p_.rounds.value) return;
      for_each_chunk(memory_.work[round], p_.call.q, memory_.next_queries,
                     [](uint4* staged, const std::byte* chunk, bool) {
                       ptx::copy_16_async(staged, chunk, kChunkBytes);
                     });
    }
  }

  __device__ __forceinline__ void take_queries(const Work& work) {
    const int thread = own_thread();
    if constexpr (Shape::kSharesQueries) ptx::sync_numbered<kMathThreads>(kQueriesBarrier);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Query query = locate(work, own_place(thread, which));
      lengths_[which] = query.live ? p_.call.length(work.request, query.row) : kPaddingRow;
      if constexpr (Shape::kSharesQueries) fetch_shared(work, query, thread, which);
    }
    ptx::wait_for_all_copies();
    if constexpr (Shape::kSharesQueries) {
      ptx::publish_to_async_readers();
      ptx::sync_numbered<kMathThreads>(kQueriesBarrier);
    } else {
      __syncwarp();
      const int lane = thread % kWarpSize;
#pragma unroll
      for (int step = 0; step < kHeadSteps; ++step)
        q_[step] = ptx::load_matrices(
            memory_.next_queries[thread / kWarpSize].at_step(0, lane % 16, step, lane / 16));
      ptx::pin(q_);
      __syncwarp();
    }
  }

  __device__ __forceinline__ void fetch_shared(const Work& work, const Query& query, int thread, int which) {
    const auto* pairs =
        reinterpret_cast<const std::uint32_t*>(p_.call.q.at(work.request.first_row + query.row, query.head));
#pragma unroll
    for (int piece = 0; piece < 2 * kHeadSteps; ++piece)
      q_[piece / 2].pairs[piece % 2 * 2 + which] = pairs[piece * 4 + first_column() / 2];
    // Each warpgroup copies one panel of the other columns.
    const int place = own_place(thread, which);
    auto* row = reinterpret_cast<std::uint32_t*>(memory_.q[turns_.warpgroup] + place * kRowBytes);
    pairs += (kWarpgroupColumns + turns_.warpgroup * kPanelColumns + first_column()) / 2;
#pragma unroll
    for (int piece = 0; piece < kPanelColumns / 8; ++piece)
      ptx::copy_word_async(row + (piece ^ place % 8) * 4 + first_column() / 2, pairs + piece * 4);
  }

  __device__ __forceinline__ void normalise_totals() {
    float factor[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      // The sums of a row without keys are zero, so the filler can stand as its factor.
      factor[which] = lengths_[which] > 0 ? normaliser(total_level_[which], total_weight_[which])
                                          : filler(lengths_[which]);
    }
#pragma unroll
    for (int i = 0; i < Values::kSize; ++i) totals_[i] = normalise(totals_[i], factor[i / 2 % 2]);
    // Every loader's notes came before a tile that this thread has waited for.
    if (!memory_.non_finite.has_any(walks_)) return;
    const int first = column_part() * kWarpgroupColumns + own_thread() % 4 * 2;
#pragma unroll
    for (int i = 0; i < Values::kSize; ++i) {
      if (memory_.non_finite.has_before(walks_, first + i / 4 * 8 + i % 2, lengths_[i / 2 % 2]))
        totals_[i] = float_from_bits(kNanF32);
    }
  }

  __device__ __forceinline__ void store(const Work& work) {
    normalise_totals();
    if constexpr (!Shape::kSharesQueries) {
      if (p_.call.out_dtype != DType::f32) return store_staged(work);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int thread = own_thread();
      const Query query = locate(work, own_place(thread, which));
      if (!query.live) continue;
      std::byte* out = p_.call.out.at(work.request.first_row + query.row, query.head);
#pragma unroll
      for (int piece = 0; piece < kWarpgroupColumns / 8; ++piece) {
        const int pair = (column_part() * kWarpgroupColumns + piece * 8) / 2 + thread % 4;
        const float* values = totals_ + 4 * piece + 2 * which;
        if (p_.call.out_dtype == DType::f32) {
          reinterpret_cast<float2*>(out)[pair] = {values[0], values[1]};
        } else if constexpr (Shape::kSharesQueries) {
          reinterpret_cast<std::uint32_t*>(out)[pair] = narrow_pair<Half>(values[0], values[1]);
        }
      }
    }
  }

  __device__ __forceinline__ void store_staged(const Work& work) const {
    const int thread = own_thread();
    const int lane = thread % kWarpSize;
#pragma unroll
    for (int step = 0; step < kHeadSteps; ++step) {
      const auto pair = [&](int i) {
        return narrow_pair<Half>(totals_[8 * step + 2 * i], totals_[8 * step + 2 * i + 1]);
      };
      ptx::store_matrices(memory_.finished[thread / kWarpSize].at_step(0, lane % 16, step, lane / 16),
                          {pair(0), pair(1), pair(2), pair(3)});
    }
    __syncwarp();
    for_each_chunk(work, p_.call.out, memory_.finished, [](const uint4* staged, std::byte* chunk, bool live) {
      if (live) *reinterpret_cast<uint4*>(chunk) = *staged;
    });
    __syncwarp();
  }

  const Params& p_;
  Memory<HeadSize>& memory_;
  Turns turns_;
  unsigned first_tile_ = 0;  // Of this walk.
  int walks_ = 0;            // That have ended.
  int lengths_[2] = {};
  ptx::Matrices q_[kHeadSteps] = {};
  Scores scores_ = {};
  ptx::Matrices weights_[kKeySteps] = {};

  // The segment so far.
  float level_[2] = {kEmptyLevel, kEmptyLevel};
  ptx::Fragment<8> weight_ = {};
  Values values_ = {};

  // The segments before it.
  float total_level_[2] = {kEmptyLevel, kEmptyLevel};
  float total_weight_[2] = {};
  float totals_[Values::kSize] = {};
};

}  // namespace samebits::attention::prefill
