// The kernel of row_attention.hpp's ops on wgmma, for values of 512 that are the start of their keys. A
// persistent block takes one RowWork of 64 heads after another.
//
//   warpgroup 2   copies or widens tile t + 1, and with a work's first tile its queries
//   warpgroup 0   scores and weighs tile t --+--> sums the left 256 columns
//   warpgroup 1                              +--> sums the right 256
//
// Shared memory: the queries, two stages, and one tile's weights as a thread of either warpgroup holds them.
// Barriers: `full` and `empty` for each stage and for the weights, and `queries_scored`.
// A segment's sums fill the registers, so the totals of the segments before it wait in the workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention/kernels/fragments.cuh"
#include "ops/attention/kernels/panels.cuh"
#include "ops/attention/kernels/row_block.cuh"
#include "ptx/registers.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma_halves.cuh"

namespace samebits::attention {

template <class Half, int KeySize>
struct WgmmaRowShape : RowShape<Half, KeySize, kWgmmaValues> {};

// What a Source fills. The two lie apart, since a stage has no room for padding.
template <class Half, int KeySize>
struct Stage<WgmmaRowShape<Half, KeySize>> {
  Panels<KeySize>& k;
  std::uint64_t& listed_keys;
};

namespace row_warpgroups {

inline constexpr int kStages = 2;
inline constexpr int kMathThreads = 2 * ptx::kWarpgroupThreads;
inline constexpr int kThreads = kMathThreads + kLoadingThreads;
inline constexpr int kColumns = kWgmmaValues / 2;
inline constexpr int kKeySteps = kTileKeys / kStep;

inline constexpr int kScoringRegisters = 200;
inline constexpr int kSummingRegisters = 184;
inline constexpr int kLoadingRegisters = 120;
static_assert(kScoringRegisters + kSummingRegisters + kLoadingRegisters == 3 * 168,
              "a block starts with 168 each");
static_assert(kWgmmaHeads == ptx::kWgmmaRows && kTileKeys == ptx::kWgmmaRows,
              "queries and keys share Panels");

template <int KeySize>
struct Memory {
  Panels<KeySize> q;
  Panels<KeySize> k[kStages];
  std::uint32_t ones[256];  // The operand that sums weights: eight swizzled rows.
  uint4 weights[kKeySteps][ptx::kWarpgroupThreads];
  float2 levels[ptx::kWarpgroupThreads];
  std::uint64_t listed_keys[kStages];
  ptx::StageBarriers stages[kStages];
  ptx::StageBarriers weighed;
  ptx::Barrier queries_scored;
};

template <class Call>
struct Params {
  Call call;
  RowSchedule schedule;
  float4* totals;  // [blocks, a thread's sums in fours, math threads]

  template <class Visit>
  __device__ __forceinline__ void for_each_work(const Visit& visit) const {
#pragma unroll 1
    for (auto item = static_cast<int>(blockIdx.x); item < schedule.lists * schedule.pieces.value;
         item += static_cast<int>(gridDim.x))
      visit(RowWork<Call>(call, schedule, schedule.pieces.divide(item), schedule.pieces.remainder(item)));
  }
};

template <class Shape, class Source, class Call>
__device__ __forceinline__ void load(const Params<Call>& p, Memory<Shape::kHeadSize>& memory) {
  static_assert(Source::kTiles == 1, "each tile is looked up before its stage is free");
  ptx::Stage at;
  std::uint32_t walks = 0;  // Their parity.
  p.for_each_work([&](const RowWork<Call>& work) {
    Source source(work);
    const int start = work.start();
    const int end = work.end();
#pragma unroll 1
    for (int tile = start; tile < end; tile += kTileKeys, at.advance(kStages)) {
      source.look_up(tile);
      memory.stages[at.index].empty.wait(at.lap ^ 1);
      Stage<Shape> stage{memory.k[at.index], memory.listed_keys[at.index]};
      source.fetch(tile, 0, stage, ptx::Eviction::normal, [] {});
      if (tile == start) {
        memory.queries_scored.wait(walks ^= 1);
        work.template copy_queries<Shape::kHeadChunks>(memory.q, kWgmmaHeads);
      }
      ptx::wait_for_all_copies();
      ptx::publish_to_async_readers();
      memory.stages[at.index].full.arrive();
    }
  });
}

// A thread holds two queries, and element i of a fragment belongs to query i / 2 % 2.
template <class Half, int KeySize, class Call, bool Scores>
class Multiplier {
 public:
  __device__ Multiplier(const Params<Call>& p, Memory<KeySize>& memory) : p_(p), memory_(memory) {}

  __device__ __forceinline__ void take(const RowWork<Call>& work) {
    const RowSchedule& schedule = p_.schedule;
    RowTotals totals[2] = {{false, kEmptyLevel, 0}, {false, kEmptyLevel, 0}};
    values_ = {};
    // The shuffles tell the compiler that these are the same in all lanes.
    const int first = __shfl_sync(kAllLanes, work.first_segment, 0);
    const int end = __shfl_sync(kAllLanes, work.end_segment, 0);
#pragma unroll 1
    for (int segment = first; segment < end; ++segment) {
      const int tiles = __shfl_sync(kAllLanes, ceil_div(work.keys_in(segment), kTileKeys), 0);
      const bool has_keys = add_segment(tiles, segment + 1 == end);
      const RowTotals part[2] = {{has_keys, level_[0], weight_.values[0]},
                                 {has_keys, level_[1], weight_.values[2]}};
      if (schedule.splits()) {
        work.store_partial(schedule.partials, segment, held(part));
      } else {
        merge_segment(part, totals, segment == first, segment + 1 == end);
      }
    }
    if (!schedule.splits()) work.template store_output<Half>(held(totals));
  }

 private:
  using Values = ptx::Fragment<kColumns>;
  using Tile = Panels<KeySize>;
  static constexpr int kFirstColumn = Scores ? 0 : kColumns;

  [[nodiscard]] static __device__ int thread() {
    return static_cast<int>(threadIdx.x % ptx::kWarpgroupThreads);
  }

  [[nodiscard]] __device__ __forceinline__ HeldSums<kColumns> held(const RowTotals (&totals)[2]) const {
    // Otherwise addresses would be worked out before a walk, and take registers from it.
    const auto own = static_cast<int>(ptx::computed_once(thread()));
    return {own / kWarpSize * kWarpQueries + own % kWarpSize / 4,
            kFirstColumn + own % 4 * 2,
            {totals[0], totals[1]},
            values_.values};
  }

  // Returns whether it has a key.
  __device__ __forceinline__ bool add_segment(int tiles, bool is_last) {
    level_[0] = level_[1] = kEmptyLevel;
    weight_ = {};
    values_ = {};
    bool has_keys = false;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, at_.advance(kStages)) {
      memory_.stages[at_.index].full.wait(at_.lap);
      const std::uint64_t listed = memory_.listed_keys[at_.index];
      has_keys |= listed != 0;
      ptx::Matrices weights[kKeySteps];
      float2 level;
      if constexpr (Scores) {
        ptx::Fragment<kTileKeys> scores = score();
        if (is_last && tile + 1 == tiles) memory_.queries_scored.arrive();
        level = weigh(scores.values, listed, weights);
        send(level, weights);
      } else {
        level = receive(weights);
      }
      if (tile > 0 && __any_sync(kAllLanes, level.x != level_[0] || level.y != level_[1])) raise_sums(level);
      level_[0] = level.x;
      level_[1] = level.y;
      add_values(weights);
      memory_.stages[at_.index].empty.arrive();
      if constexpr (!Scores) memory_.weighed.empty.arrive();
    }
    return has_keys;
  }

  [[nodiscard]] __device__ __forceinline__ ptx::Fragment<kTileKeys> score() const {
    const ptx::SwizzledRows q = ptx::SwizzledRows::at(&memory_.q);
    const ptx::SwizzledRows k = ptx::SwizzledRows::at(&memory_.k[at_.index]);
    ptx::Fragment<kTileKeys> scores = {};
    scores.pin();
    ptx::wgmma_fence();
#pragma unroll
    for (int panel = 0; panel < Tile::kCount; ++panel)
      ptx::wgmma_k_block<Half>(scores, q + panel * Tile::kBytes, k + panel * Tile::kBytes, panel > 0);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    scores.pin();
    return scores;
  }

  // Returns the levels after the tile. Sixteen columns of a fragment have the layout of one left operand.
  __device__ __forceinline__ float2 weigh(float (&scores)[kTileKeys / 2], std::uint64_t listed,
                                          ptx::Matrices (&weights)[kKeySteps]) const {
    if (~listed != 0) {
      const std::uint64_t own = listed >> thread() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        if ((own >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i] = -INFINITY;
      }
    }
    const float to_logit = logit_scale(p_.call.queries.scale);
    const float2 level{next_level(level_[0], top_score(scores, 0), to_logit),
                       next_level(level_[1], top_score(scores, 1), to_logit)};
    const Weigher<Half> weighers[2] = {{level.x, to_logit}, {level.y, to_logit}};
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i)
      weights[i / 4].pairs[i % 4] =
          narrow_pair<Half>(weighers[i % 2](scores[2 * i]), weighers[i % 2](scores[2 * i + 1]));
    return level;
  }

  // The weights pass once for each tile, so their barriers' parity is the stage's index.
  __device__ __forceinline__ void send(float2 level, const ptx::Matrices (&weights)[kKeySteps]) const {
    memory_.weighed.empty.wait(at_.index ^ 1);
    memory_.levels[thread()] = level;
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const auto& pairs = weights[step].pairs;
      memory_.weights[step][thread()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    memory_.weighed.full.arrive();
  }

  __device__ __forceinline__ float2 receive(ptx::Matrices (&weights)[kKeySteps]) const {
    memory_.weighed.full.wait(at_.index);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const uint4 pairs = memory_.weights[step][thread()];
      weights[step] = {{pairs.x, pairs.y, pairs.z, pairs.w}};
    }
    return memory_.levels[thread()];
  }

  __device__ __forceinline__ void raise_sums(float2 level) {
    const float factor[2] = {level_factor(level_[0], level.x), level_factor(level_[1], level.y)};
    scale_queries(values_.values, factor);
    scale_queries(weight_.values, factor);
  }

  __device__ __forceinline__ void add_values(ptx::Matrices (&weights)[kKeySteps]) {
    const ptx::SwizzledRows v =
        ptx::SwizzledRows::at(memory_.k[at_.index].at(0, 0, kFirstColumn * 2 / kChunkBytes));
    const auto pin = [&] {
      ptx::pin(weights);
      values_.pin();
      weight_.pin();
    };
    pin();
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      ptx::wgmma_half_step<Half>(weight_, weights[step], ptx::SwizzledRows::at(memory_.ones), true);
      ptx::wgmma_half_step<Half>(values_, weights[step],
                                 ptx::TransposedRows<Tile::kBytes>{v.skip_rows(step * kStep)}, true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    pin();
  }

  // Afterwards values_ holds the totals.
  __device__ __forceinline__ void merge_segment(const RowTotals (&part)[2], RowTotals (&totals)[2],
                                                bool is_first, bool is_last) {
    float factor[2];
    float part_factor[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float level = fmaxf(totals[which].level, part[which].level);
      factor[which] = level_factor(totals[which].level, level);
      part_factor[which] = level_factor(part[which].level, level);
      totals[which] = {totals[which].has_keys || part[which].has_keys, level,
                       merge(totals[which].weight, factor[which], part[which].weight, part_factor[which])};
    }
    constexpr int kFours = Values::kSize / 4;
    float4* kept = p_.totals + (blockIdx.x * kFours * kMathThreads + ptx::computed_once(threadIdx.x));
    // A first segment has nothing to wait for. Another keeps as many loads in flight as there are registers.
    constexpr int kAtOnce = 8;
    float4 earlier[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) earlier[i] = is_first ? float4{} : __ldcg(kept + i * kMathThreads);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      float4& total = earlier[i % kAtOnce];
      float* own = values_.values + 4 * i;
      own[0] = merge(total.x, factor[0], own[0], part_factor[0]);
      own[1] = merge(total.y, factor[0], own[1], part_factor[0]);
      own[2] = merge(total.z, factor[1], own[2], part_factor[1]);
      own[3] = merge(total.w, factor[1], own[3], part_factor[1]);
      if (!is_first && i + kAtOnce < kFours) total = __ldcg(kept + (i + kAtOnce) * kMathThreads);
      if (!is_last) __stcg(kept + i * kMathThreads, {own[0], own[1], own[2], own[3]});
    }
  }

  const Params<Call>& p_;
  Memory<KeySize>& memory_;
  ptx::Stage at_;

  // The segment so far.
  float level_[2] = {};
  ptx::Fragment<8> weight_ = {};
  Values values_ = {};
};

template <class Shape, class Sources, class Call>
__global__ void __launch_bounds__(kThreads, 1) attend_rows(const __grid_constant__ Params<Call> p) {
  using Half = typename Shape::Half;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& memory = *reinterpret_cast<Memory<Shape::kHeadSize>*>(ptx::computed_once(shared_memory));
  const int warpgroup = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / ptx::kWarpgroupThreads), 0);
  ptx::allow_next_kernel();
  if (threadIdx.x < std::size(memory.ones)) memory.ones[threadIdx.x] = narrow_pair<Half>(1.0F, 1.0F);
  if (threadIdx.x == 0) {
    for (ptx::StageBarriers& stage : memory.stages) {
      stage.full.init(ptx::kWarpgroupThreads);
      stage.empty.init(kMathThreads);
    }
    memory.weighed.full.init(ptx::kWarpgroupThreads);
    memory.weighed.empty.init(ptx::kWarpgroupThreads);
    memory.queries_scored.init(ptx::kWarpgroupThreads);
    ptx::publish_barriers();
  }
  ptx::publish_to_async_readers();
  __syncthreads();
  ptx::wait_for_prior_kernels();

  const auto multiply = [&]<bool Scores>() {
    ptx::grow_registers<(Scores ? kScoringRegisters : kSummingRegisters)>();
    Multiplier<Half, Shape::kHeadSize, Call, Scores> multiplier(p, memory);
    p.for_each_work([&](const RowWork<Call>& work) { multiplier.take(work); });
  };
  if (warpgroup == 0) {
    multiply.template operator()<true>();
  } else if (warpgroup == 1) {
    multiply.template operator()<false>();
  } else {
    ptx::shrink_registers<kLoadingRegisters>();
    Sources::template with_source<Shape>(
        p.call, [&]<class Source>(std::type_identity<Source>) { load<Shape, Source>(p, memory); });
  }
}

template <int KeySize, class Sources, class Call>
void launch(const Call& call, const Launch& launch) {
  static_assert(sizeof(Memory<KeySize>) <= kMaxSharedBytes, "the stages must fit in shared memory");
  Params<Call> p{
      call, {call.queries, kWgmmaHeads, kOrderSince}, reinterpret_cast<float4*>(launch.workspace.data())};
  if (launch.variant == kSplitWgmma) p.schedule.split(call, launch, 1);
  const Grid grid{dim3(std::min(p.schedule.lists * p.schedule.pieces.value, usable_sms(launch))),
                  dim3(kThreads), sizeof(Memory<KeySize>)};
  const auto with_half = [&]<class Half>(Half) {
    using Shape = WgmmaRowShape<Half, KeySize>;
    launch_kernel<attend_rows<Shape, Sources, Call>>(grid, launch.stream, p);
  };
  call.queries.dtype == DType::bf16 ? with_half(Bf16{}) : with_half(F16{});
  if (p.schedule.splits()) launch_merge(call, p.schedule.partials, launch.stream);
}

}  // namespace row_warpgroups
}  // namespace samebits::attention
