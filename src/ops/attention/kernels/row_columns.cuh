// The kernels of row_attention.hpp's ops for a few rows, with values of 512 that are the start of their keys.
// A segment is one chain, but each key's scores and each column's sums are free of the others'. So the GPU
// is filled twice, and merge_rows follows:
//
//   score_keys   a block takes 64 heads by some runs of 32 keys, and leaves the scores and the keys' places
//   sum_columns  a block takes a few heads by a few columns through one segment
//
// An op brings Groups, which is made from the call and the list. It can find(kv_head, place) a key or
// the hole(), and load(key, place, group) and widen(group, place) 16 of its values. load_tail(key, chunk)
// gives those past the first 512. All threads load, and the next run's loads are in flight during the
// products.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "ops/attention/kernels/fragments.cuh"
#include "ops/attention/kernels/panels.cuh"
#include "ops/attention/kernels/row_block.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::attention::row_columns {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kThreadGroups = 4;
inline constexpr int kRunKeys = 32;
inline constexpr int kPieceKeys = 8;

// What the first kernel leaves for the second, in the workspace.
struct Scored {
  template <class Call>
  Scored(const Call& call, WorkspaceCursor& workspace)
      : places(call.most_places()),
        bundles(ceil_div(call.queries.group, kWarpQueries)),
        kv_heads(call.queries.heads / call.queries.group),
        keys(workspace.take<const std::byte*>(std::int64_t{call.queries.rows} * kv_heads * places)),
        scores(workspace.take<float4>(std::int64_t{call.queries.rows} * kv_heads * bundles * places /
                                      kPieceKeys * kWarpSize)) {}

  template <class Work>
  [[nodiscard]] __device__ const std::byte** keys_of(const Work& work) const {
    return keys + (work.row * kv_heads + work.kv_head) * places;
  }
  // The lane's, in the work's bundle `bundle` of 16 heads. Those past the last repeat it.
  template <class Work>
  [[nodiscard]] __device__ float4* scores_of(const Work& work, int bundle) const {
    const int own =
        min(bundles - 1, bundle + (work.first_head - work.kv_head * work.call.queries.group) / kWarpQueries);
    const int list = (work.row * kv_heads + work.kv_head) * bundles + own;
    return scores + (list * (places / kPieceKeys) * kWarpSize + threadIdx.x % kWarpSize);
  }

  int places;
  int bundles;
  int kv_heads;
  const std::byte** keys;  // [rows, kv_heads, places]
  float4* scores;          // [rows, kv_heads, bundles, places / 8, lanes], as the tensor cores lay them out
};

template <int KeySize>
struct ScoringMemory {
  Panels<KeySize> q;
  Panels<KeySize, kRunKeys> k;
  bool is_listed[kRunKeys];
};

// For a warpgroup.
template <class Half, int KeySize>
__device__ __forceinline__ ptx::Fragment<kRunKeys> score_run(ScoringMemory<KeySize>& memory) {
  ptx::Fragment<kRunKeys> scores = {};
  scores.pin();
  ptx::wgmma_fence();
#pragma unroll
  for (int panel = 0; panel < Panels<KeySize>::kCount; ++panel) {
    ptx::wgmma_k_block<Half>(scores, ptx::SwizzledRows::at(memory.q.chunks[panel]),
                             ptx::SwizzledRows::at(memory.k.chunks[panel]), panel > 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  scores.pin();
#pragma unroll
  for (int i = 0; i < kRunKeys / 2; ++i) {
    if (!memory.is_listed[i / 4 * kPieceKeys + threadIdx.x % 4 * 2 + i % 2]) scores.values[i] = -INFINITY;
  }
  return scores;
}

// The grid is [bundles of 64 heads, pieces]. Four lanes of each warpgroup share a key.
template <class Half, int KeySize, class Groups, class Call>
__global__ void __launch_bounds__(kThreads, 2)
    score_keys(const __grid_constant__ Call call, const __grid_constant__ RowSchedule schedule,
               const __grid_constant__ Scored scored) {
  constexpr int kLanes = 4;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& memory = *reinterpret_cast<ScoringMemory<KeySize>*>(shared_memory);
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
  const auto warpgroup = static_cast<int>(threadIdx.x / ptx::kWarpgroupThreads);
  const auto key = static_cast<int>(threadIdx.x / kLanes % kRunKeys);
  const auto lane = static_cast<int>(threadIdx.x % kLanes);
  const auto group = [&](int i) { return (warpgroup * kThreadGroups + i) * kLanes + lane; };
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();  // Only now, since it reads the call before it waits.

  const RowWork<Call> work(call, schedule, static_cast<int>(blockIdx.x), 0);
  const auto runs = static_cast<unsigned>(round_up(work.end(), kTileKeys) / kRunKeys);
  const auto first = static_cast<int>(blockIdx.y * runs / gridDim.y) * kRunKeys;
  const auto end = static_cast<int>((blockIdx.y + 1) * runs / gridDim.y) * kRunKeys;
  if (first == end) return;
  const int heads = min(kWgmmaHeads, work.end_head() - work.first_head);
  if (warpgroup == 1) work.template copy_queries<KeySize / kVecSize>(memory.q, round_up(heads, kWarpQueries));

  const Groups groups(call, work.list);
  const std::byte* found = nullptr;  // Each of a key's lanes finds it for another run.
  const std::byte* own = nullptr;
  Group stored[kThreadGroups];
  uint4 tail{};
  const auto load = [&](int start) {
    const int turn = (start - first) / kRunKeys % kLanes;
    const int place = start + lane * kRunKeys + key;
    if (turn == 0 && place < end) scored.keys_of(work)[place] = found = groups.find(work.kv_head, place);
    own = pointer_of_lane(found, static_cast<int>(threadIdx.x) - lane + turn);
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) stored[i] = groups.load(own, start, group(i));
    if constexpr (KeySize > kWgmmaValues) tail = groups.load_tail(own, warpgroup * kLanes + lane);
  };

  load(first);
#pragma unroll 1
  for (int start = first; start < end; start += kRunKeys) {
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) {
      const Group values = groups.template widen<Half>(stored[i], start);
      *memory.k.at(0, key, 2 * group(i)) = values.low;
      *memory.k.at(0, key, 2 * group(i) + 1) = values.high;
    }
    if constexpr (KeySize > kWgmmaValues)
      *memory.k.at(0, key, kWgmmaValues / kVecSize + warpgroup * kLanes + lane) = tail;
    if (warpgroup == 0 && lane == 0) memory.is_listed[key] = own != hole();
    ptx::wait_for_all_copies();
    ptx::publish_to_async_readers();
    __syncthreads();
    if (start + kRunKeys < end) load(start + kRunKeys);
    if (warp < kWarps / 2) {
      const ptx::Fragment<kRunKeys> scores = score_run<Half>(memory);
#pragma unroll
      for (int piece = 0; piece < kRunKeys / kPieceKeys && warp * kWarpQueries < heads; ++piece) {
        const float* four = scores.values + 4 * piece;
        scored.scores_of(work, warp)[(start / kPieceKeys + piece) * kWarpSize] = {four[0], four[1], four[2],
                                                                                  four[3]};
      }
    }
    __syncthreads();
  }
}

// In each run of keys, a warp weighs one tile for one bundle of 16 heads. It then sums some columns of all
// the run's tiles for that bundle.
template <class Half, int Heads, class Groups, class Call>
class ColumnBlock {
 public:
  static constexpr int kBundles = Heads / kWarpQueries;
  static constexpr int kTiles = kWarps / kBundles;
  static constexpr int kKeys = kTiles * kTileKeys;
  static constexpr int kKeyGroups = kThreads * kThreadGroups / kKeys;
  static constexpr int kColumns = kKeyGroups * kGroupSize;
  static constexpr int kSliceColumns = std::max(kStep, kColumns / kTiles);
  static constexpr int kKeySteps = kTileKeys / kStep;

  struct Memory {
    uint4 values[kKeys][2 * kKeyGroups + 1];  // The spare chunk puts a matrix's rows in different banks.
    uint4 weights[kTiles][kBundles][kKeySteps][kWarpSize];
    float2 tops[kTiles][kBundles][8];
  };

  __device__ ColumnBlock(const Call& call, const RowSchedule& schedule, const Scored& scored, Memory& memory)
      : work_(call, schedule, static_cast<int>(blockIdx.z), blockIdx.y),
        groups_(call, work_.list),
        scored_(scored),
        memory_(memory),
        to_logit_(logit_scale(call.queries.scale)),
        end_(round_up(work_.end(), kTileKeys)) {}

  __device__ __forceinline__ void run(const RowPartials& partials, bool rehearses) {
    const int first = work_.start();
    if (work_.first_segment == work_.end_segment) return ptx::wait_for_prior_kernels();
    for (float& score : scores_) score = -INFINITY;
      // The run before the first only loads. One before that adds nothing, but fetches the instructions.
#pragma unroll 1
    for (int start = first - (rehearses ? 2 : 1) * kKeys; start < end_; start += kKeys) {
      const bool loads = start + kKeys >= first && start + kKeys < end_;
      const bool computes = start != first - kKeys;
      if (!computes) ptx::wait_for_prior_kernels();
      if (loads) find_keys(start + kKeys);
      if (computes) {
        store_tops_and_values(start);
        __syncthreads();
        weigh();
      }
      if (loads) load(start + kKeys);
      if (!computes) continue;
      __syncthreads();
      if (adds()) add(start);
      __syncthreads();
    }
    const bool has_keys = __syncthreads_or(met_keys_) != 0;
    if (!adds()) return;
    work_.store_partial(
        partials, work_.first_segment,
        HeldSums<kSliceColumns>{
            bundle_ * kWarpQueries + lane_ / 4,
            static_cast<int>(blockIdx.x) * kColumns + slice_ * kSliceColumns + lane_ % 4 * 2,
            {{has_keys, sums_.level[0], sums_.weight[0]}, {has_keys, sums_.level[1], sums_.weight[2]}},
            sums_.value[0]});
  }

 private:
  struct Slice {
    static constexpr int kSliceColumns = ColumnBlock::kSliceColumns;
  };

  [[nodiscard]] __device__ bool adds() const { return slice_ * kSliceColumns < kColumns; }
  [[nodiscard]] static __device__ int key(int i) {
    return static_cast<int>((i * kThreads + threadIdx.x) / kKeyGroups);
  }
  [[nodiscard]] static __device__ int group() { return static_cast<int>(threadIdx.x % kKeyGroups); }

  // What lies past the end repeats the last tile, and is not added.
  __device__ __forceinline__ void find_keys(int start) {
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) keys_[i] = scored_.keys_of(work_)[min(start + key(i), end_ - 1)];
  }

  __device__ __forceinline__ void load(int start) {
    const int tile = min(start + slice_ * kTileKeys, end_ - kTileKeys);
    const float4* pieces = scored_.scores_of(work_, bundle_) + tile / kPieceKeys * kWarpSize;
#pragma unroll
    for (int i = 0; i < kTileKeys / kPieceKeys; ++i) {
      const float4 four = pieces[i * kWarpSize];
      scores_[4 * i] = four.x;
      scores_[4 * i + 1] = four.y;
      scores_[4 * i + 2] = four.z;
      scores_[4 * i + 3] = four.w;
    }
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) {
      met_keys_ |= keys_[i] != hole();
      stored_[i] = groups_.load(keys_[i], start, static_cast<int>(blockIdx.x) * kKeyGroups + group());
    }
  }

  __device__ __forceinline__ void store_tops_and_values(int start) const {
    const float2 top{top_score(scores_, 0), top_score(scores_, 1)};
    if (lane_ % 4 == 0) memory_.tops[slice_][bundle_][lane_ / 4] = top;
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) {
      const Group values = groups_.template widen<Half>(stored_[i], start);
      memory_.values[key(i)][2 * group()] = values.low;
      memory_.values[key(i)][2 * group() + 1] = values.high;
    }
  }

  __device__ __forceinline__ void pass_tile(int tile, float (&level)[2]) const {
    const float2 top = memory_.tops[tile][bundle_][lane_ / 4];
    level[0] = next_level(level[0], top.x, to_logit_);
    level[1] = next_level(level[1], top.y, to_logit_);
  }

  __device__ __forceinline__ void weigh() {
    float own[2] = {};
#pragma unroll 2
    for (int tile = 0; tile < kTiles; ++tile) {
      pass_tile(tile, level_);
      if (tile == slice_) own[0] = level_[0], own[1] = level_[1];
    }
    const Weigher<Half> weighers[2] = {{own[0], to_logit_}, {own[1], to_logit_}};
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const auto pair = [&](int i) {
        const float* two = scores_ + 8 * step + 2 * i;
        return narrow_pair<Half>(weighers[i % 2](two[0]), weighers[i % 2](two[1]));
      };
      memory_.weights[slice_][bundle_][step][lane_] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  __device__ __forceinline__ void add(int start) {
    const std::uint32_t ones = narrow_pair<Half>(1.0F, 1.0F);
#pragma unroll 1
    for (int tile = 0; tile < min(kTiles, (end_ - start) / kTileKeys); ++tile) {
      float level[2] = {sums_.level[0], sums_.level[1]};
      pass_tile(tile, level);
      sums_.raise_to(level);
      sums_.level[0] = level[0];
      sums_.level[1] = level[1];
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        const uint4 pairs = memory_.weights[tile][bundle_][step][lane_];
        const ptx::Matrices weights{{pairs.x, pairs.y, pairs.z, pairs.w}};
        ptx::mma_16x8x16<Half>(sums_.weight, weights, ones, ones);
#pragma unroll
        for (int i = 0; i < kSliceColumns / kVecSize; i += 2) {
          const ptx::Matrices v = ptx::load_matrices_transposed(
              &memory_.values[tile * kTileKeys + step * kStep + lane_ % 16]
                             [slice_ * kSliceColumns / kVecSize + i + lane_ / 16]);
          ptx::mma_16x8x16<Half>(sums_.value[i], weights, v.pairs[0], v.pairs[1]);
          ptx::mma_16x8x16<Half>(sums_.value[i + 1], weights, v.pairs[2], v.pairs[3]);
        }
      }
    }
  }

  RowWork<Call> work_;
  Groups groups_;
  const Scored& scored_;
  Memory& memory_;
  float to_logit_;
  int end_;
  int lane_ = static_cast<int>(threadIdx.x % kWarpSize);
  int bundle_ = static_cast<int>(threadIdx.x / kWarpSize % kBundles);
  int slice_ = static_cast<int>(threadIdx.x / kWarpSize / kBundles);

  const std::byte* keys_[kThreadGroups] = {};
  Group stored_[kThreadGroups] = {};
  float scores_[kTileKeys / 2] = {};
  float level_[2] = {kEmptyLevel, kEmptyLevel};  // After the latest run that was weighed.
  bool met_keys_ = false;
  Sums<Slice> sums_;
};

// The grid is [columns, segments, bundles].
template <class Half, int Heads, class Groups, class Call>
__global__ void __launch_bounds__(kThreads, Heads < kWgmmaHeads ? 2 : 1)
    sum_columns(const __grid_constant__ Call call, const __grid_constant__ RowSchedule schedule,
                const __grid_constant__ Scored scored, bool rehearses) {
  using Block = ColumnBlock<Half, Heads, Groups, Call>;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  ptx::allow_next_kernel();
  Block(call, schedule, scored, *reinterpret_cast<typename Block::Memory*>(shared_memory))
      .run(schedule.partials, rehearses);
}

template <class Call>
std::size_t workspace_bytes(const Call& call) {
  WorkspaceCursor counter;
  const RowPartials partials(call.queries, call.most_segments(), counter);
  const Scored scored(call, counter);
  return counter.bytes();
}

template <int KeySize, class Groups, class Call>
void launch_columns(const Call& call, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace.data());
  const RowPartials partials(call.queries, call.most_segments(), workspace);
  const Scored scored(call, workspace);
  const auto sum = [&]<class Half, int Heads> {
    using Block = ColumnBlock<Half, Heads, Groups, Call>;
    RowSchedule schedule(call.queries, Heads, kOrderSince);
    schedule.partials = partials;
    schedule.pieces = Divisor::of(partials.segments);
    const dim3 blocks(kWgmmaValues / Block::kColumns, partials.segments, schedule.lists);
    launch_kernel<sum_columns<Half, Heads, Groups, Call>>(
        {blocks, dim3(kThreads), sizeof(typename Block::Memory)}, launch.stream, call, schedule, scored,
        std::cmp_less_equal(blocks.x * blocks.y * blocks.z, usable_sms(launch)));
  };
  const auto with_half = [&]<class Half>(Half) {
    const RowSchedule whole(call.queries, kWgmmaHeads, kOrderSince);
    const int pieces = std::clamp(2 * usable_sms(launch) / whole.lists, 1, scored.places / kRunKeys);
    launch_kernel<score_keys<Half, KeySize, Groups, Call>>(
        {dim3(whole.lists, pieces), dim3(kThreads), sizeof(ScoringMemory<KeySize>)}, launch.stream, call,
        whole, scored);
    if (launch.variant == kColumns16) return sum.template operator()<Half, 16>();
    sum.template operator()<Half, 32>();
  };
  call.queries.dtype == DType::bf16 ? with_half(Bf16{}) : with_half(F16{});
  launch_merge(call, partials, launch.stream);
}

}  // namespace samebits::attention::row_columns
