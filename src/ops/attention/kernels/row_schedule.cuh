// What the kernels of row_attention.hpp's ops share: how a call is dealt out, and where its results go.
#pragma once

#include <algorithm>
#include <string_view>

#include "core/divisor.hpp"
#include "core/launch.cuh"
#include "core/workspace.hpp"
#include "ops/attention/kernels/block.cuh"
#include "ops/attention/row_attention.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/registers.cuh"
#include "ptx/store_pairs.cuh"

namespace samebits::attention {

inline constexpr std::string_view kWalk = "walk";
inline constexpr std::string_view kSplit = "split";
inline constexpr std::string_view kWalkWgmma = "walk_wgmma";
inline constexpr std::string_view kSplitWgmma = "split_wgmma";
inline constexpr std::string_view kColumns16 = "columns_16";
inline constexpr std::string_view kColumns32 = "columns_32";

inline constexpr int kWgmmaHeads = 64;
inline constexpr int kWgmmaValues = 512;
inline constexpr int kLoadingThreads = 128;

// A bundle is some of one row's heads that share a KV head. Each bundle's list is cut into `pieces`.
struct RowSchedule {
  RowSchedule(const RowQueries& queries, int heads_in_bundle, int numerics_version)
      : bundle_heads(heads_in_bundle),
        bundles(Divisor::of(ceil_div(queries.group, bundle_heads))),
        kv_heads(Divisor::of(queries.heads / queries.group)),
        lists(queries.rows * kv_heads.value * bundles.value),
        numerics(numerics_version) {}

  // Shares the segments among as many blocks as run at once.
  template <class Call>
  void split(const Call& call, const Launch& launch, int blocks_per_sm) {
    if constexpr (requires { call.partials; }) {
      if (is_dealt(call)) {
        partials = call.partials;
        pieces = Divisor::of(partials.segments);
        return;
      }
    }
    WorkspaceCursor workspace(launch.workspace.data());
    partials = {call.queries, call.most_segments(), workspace};
    pieces = Divisor::of(std::clamp(blocks_per_sm * usable_sms(launch) / lists, 1, partials.segments));
  }
  [[nodiscard]] __host__ __device__ bool splits() const { return partials.segments > 0; }

  int bundle_heads;
  Divisor bundles;
  Divisor kv_heads;
  int lists;
  Divisor pieces = Divisor::of(1);
  int numerics;
  RowPartials partials;
  int stages = 0;
};

// A thread's share of two queries' sums, as the tensor cores lay them out.
template <int Columns>
struct HeldSums {
  int query;   // In the bundle. The second is eight further on.
  int column;  // The first of two neighbours, which recur every eight.
  RowTotals totals[2];
  const float* values;  // Two of the first query, two of the second, and so on.
};

// A bundle, and a run of whole segments of its list. Either those are all, and the block writes the output,
// or it leaves each segment's sums for merge_rows.
template <class Call>
struct RowWork {
  __device__ __forceinline__ RowWork(const Call& whole, const RowSchedule& schedule, int bundle,
                                     unsigned piece)
      : call(whole),
        // Later rows take longer.
        row(call.queries.rows - 1 - schedule.kv_heads.divide(schedule.bundles.divide(bundle))),
        kv_head(schedule.kv_heads.remainder(schedule.bundles.divide(bundle))),
        first_head(kv_head * call.queries.group + schedule.bundles.remainder(bundle) * schedule.bundle_heads),
        list(call.list_of(row)),
        first_segment(schedule.pieces.divide(static_cast<int>(piece) * list.segments())),
        end_segment(schedule.pieces.divide(static_cast<int>(piece + 1) * list.segments())) {
    if (!is_dealt(call)) return;
    first_segment = dealt_segment(call, list, static_cast<int>(piece));
    end_segment = first_segment + 1;
  }

  [[nodiscard]] __device__ int start() const { return list.start(first_segment); }
  [[nodiscard]] __device__ int end() const { return list.start(end_segment); }
  [[nodiscard]] __device__ int keys_in(int segment) const {
    return list.start(segment + 1) - list.start(segment);
  }
  [[nodiscard]] __device__ int end_head() const { return (kv_head + 1) * call.queries.group; }

  // For the loading threads. Places past the last head repeat it, and their results are dropped.
  template <int Chunks, class Tile>
  __device__ __forceinline__ void copy_queries(Tile& tile, int queries) const {
    constexpr int kLanesInHead = 8;
    const auto thread = static_cast<int>(threadIdx.x % kLoadingThreads);
#pragma unroll 1
    for (int query = thread / kLanesInHead; query < queries; query += kLoadingThreads / kLanesInHead) {
      const std::byte* head = call.queries.q.at(row, min(first_head + query, end_head() - 1));
      const uint4* source =
          ptx::computed_once_global(reinterpret_cast<const uint4*>(head) + thread % kLanesInHead);
      uint4* target = tile.at(0, query, thread % kLanesInHead);
#pragma unroll
      for (int first = 0; first < Chunks; first += kLanesInHead) {
        ptx::copy_16_async(target + (tile.at(0, 0, first) - tile.at(0, 0, 0)), source + first,
                           first * kChunkBytes < call.queries.key_size * 2 ? kChunkBytes : 0);
      }
    }
  }

  template <int Columns>
  __device__ __forceinline__ void store_partial(const RowPartials& partials, int segment,
                                                const HeldSums<Columns>& sums) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int head = first_head + sums.query + 8 * which;
      if (head >= end_head()) continue;
      const std::int64_t index =
          (std::int64_t{row} * call.queries.heads + head) * partials.segments + partial_index(call, segment);
      const RowTotals& totals = sums.totals[which];
      if (sums.column == 0) {
        *reinterpret_cast<float2*>(partials.levels_and_weights + index * partials.pair_pitch) = {
            totals.has_keys ? totals.level : -INFINITY, stored_sum(totals.weight, totals.level)};
      }
      auto* pairs = reinterpret_cast<float2*>(partials.values + index * partials.value_pitch + sums.column);
#pragma unroll
      for (int i = 0; i < Columns / 2; i += 4) {
        pairs[i] = {stored_sum(sums.values[i + 2 * which], totals.level),
                    stored_sum(sums.values[i + 2 * which + 1], totals.level)};
      }
    }
  }

  template <class Half, int Columns>
  __device__ __forceinline__ void store_output(const HeldSums<Columns>& sums) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int head = first_head + sums.query + 8 * which;
      const float factor = call.output_factor(list, min(head, end_head() - 1), sums.totals[which]);
      const int first = sums.column & -8;
      ptx::store_pairs<Half, Columns>(call.queries.out.at(row, head), call.queries.out_dtype == DType::f32,
                                      first, head < end_head() ? first + Columns : 0, [&](int piece, int i) {
                                        return normalise(sums.values[4 * piece + 2 * which + i], factor);
                                      });
    }
  }

  const Call& call;
  int row;
  int kv_head;
  int first_head;
  typename Call::List list;
  int first_segment;
  int end_segment;
};

inline constexpr int kMergeThreads = kWgmmaValues / 4;

// A thread takes four columns of one query. It loads `Batch` segments at a time, before it knows how many
// count.
template <int Batch, class Call>
__global__ void __launch_bounds__(kMergeThreads)
    merge_rows(const __grid_constant__ Call call, const RowPartials partials, const Divisor heads) {
  ptx::allow_next_kernel();
  const RowQueries& queries = call.queries;
  const auto query = static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
  const std::int64_t index = std::int64_t{query} * partials.segments;
  const auto* columns =
      reinterpret_cast<const float4*>(partials.values + index * queries.value_size) + threadIdx.x;
  const auto* pairs = reinterpret_cast<const float2*>(partials.levels_and_weights) + index;
  if (query >= queries.rows * queries.heads) return;
  ptx::wait_for_prior_kernels();

  const typename Call::List list = call.list_of(heads.divide(query));
  RowTotals totals{false, kEmptyLevel, 0};
  float4 sums{};
  int first = 0;
#pragma unroll 1
  do {
    float2 parts[Batch];
    float4 values[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const unsigned segment = min(first + i, partials.segments - 1);
      parts[i] = __ldcg(pairs + segment);
      values[i] = __ldcg(columns + segment * blockDim.x);
    }
    const int left = list.segments() - first;
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const float level = fmaxf(totals.level, parts[i].x);
      const float factor = level_factor(totals.level, level);
      const float part_factor = level_factor(parts[i].x, level);
      const auto merge_into = [&](float& total, float part) {
        total = i < left ? merge(total, factor, part, part_factor) : total;
      };
      totals.has_keys |= i < left && parts[i].x != -INFINITY;
      totals.level = i < left ? level : totals.level;
      merge_into(totals.weight, parts[i].y);
      merge_into(sums.x, values[i].x);
      merge_into(sums.y, values[i].y);
      merge_into(sums.z, values[i].z);
      merge_into(sums.w, values[i].w);
    }
    first += Batch;
  } while (first < list.segments());

  const float factor = call.output_factor(list, heads.remainder(query), totals);
  sums = {normalise(sums.x, factor), normalise(sums.y, factor), normalise(sums.z, factor),
          normalise(sums.w, factor)};
  std::byte* out = queries.out.at(heads.divide(query), heads.remainder(query));
  if (queries.out_dtype == DType::f32) {
    reinterpret_cast<float4*>(out)[threadIdx.x] = sums;
  } else {
    reinterpret_cast<uint2*>(out)[threadIdx.x] =
        queries.out_dtype == DType::bf16
            ? uint2{narrow_pair<Bf16>(sums.x, sums.y), narrow_pair<Bf16>(sums.z, sums.w)}
            : uint2{narrow_pair<F16>(sums.x, sums.y), narrow_pair<F16>(sums.z, sums.w)};
  }
}

template <class Call>
void launch_merge(const Call& call, const RowPartials& partials, Stream stream) {
  constexpr int kFew = 4;
  if (is_dealt(call)) return;
  const RowQueries& queries = call.queries;
  const int in_block = kWgmmaValues / queries.value_size;
  const Grid grid{dim3(ceil_div(queries.rows * queries.heads, in_block)),
                  dim3(kMergeThreads / in_block, in_block)};
  if (partials.segments <= kFew) {
    launch_kernel<merge_rows<kFew, Call>>(grid, stream, call, partials, Divisor::of(queries.heads));
  } else {
    launch_kernel<merge_rows<3 * kFew, Call>>(grid, stream, call, partials, Divisor::of(queries.heads));
  }
}

// Each key's scores wait in the workspace, so this bounds that at 64 MiB and the segments' sums.
template <class Call, class Op>
bool fits_columns(const Op& op) {
  constexpr std::int64_t kMostPlaces = 1 << 18;
  const Call call(op);
  return call.queries.value_size == kWgmmaValues &&
         std::int64_t{RowSchedule(call.queries, kWgmmaHeads, kOrderSince).lists} * call.most_places() <=
             kMostPlaces;
}

template <class Call, class Op>
std::size_t split_workspace_bytes(const Op& op) {
  const Call call(op);
  WorkspaceCursor counter;
  const RowPartials unused(call.queries, call.most_segments(), counter);
  return counter.bytes();
}

// Between segments, a wgmma block that walks keeps its totals in the workspace.
template <class Call, class Op>
std::size_t totals_workspace_bytes(const Op& op) {
  const Call call(op);
  const int lists = RowSchedule(call.queries, kWgmmaHeads, kOrderSince).lists;
  const std::size_t blocks =
      call.most_segments() > 1 ? std::min(lists, gpu_info(op.q.device.index).sm_count) : 0;
  return blocks * kWgmmaHeads * call.queries.value_size * sizeof(float);
}

// Narrow blocks finish a tile sooner than wide ones, but read it once for each 16 heads, so wide ones take
// over where narrow ones would not all run at once.
inline bool takes_wide_blocks(const RowQueries& queries, std::int64_t segments, Device gpu) {
  return !is_portable(gpu) && queries.value_size == kWgmmaValues && queries.group > kWgmmaHeads / 2 &&
         RowSchedule(queries, kWarpQueries, kOrderSince).lists * segments > gpu_info(gpu.index).sm_count;
}

// Taking columns apart reads keys more than once, which pays while few are listed. It splits only where that
// gives each list a second block, which also bounds the workspace.
template <class Call>
std::string_view choose_rows(const Call& call, Device gpu) {
  constexpr std::int64_t kMostPlacesByColumns = 1 << 14;
  const RowQueries& queries = call.queries;
  const int sms = gpu_info(gpu.index).sm_count;
  const std::int64_t narrow_blocks =
      std::int64_t{RowSchedule(queries, kWarpQueries, kOrderSince).lists} * call.most_segments();
  const std::int64_t places =
      std::int64_t{RowSchedule(queries, kWgmmaHeads, kOrderSince).lists} * call.most_places();
  if (!is_portable(gpu) && queries.value_size == kWgmmaValues && places <= kMostPlacesByColumns &&
      call.most_places() > 256)
    return narrow_blocks <= 16 ? kColumns16 : kColumns32;
  const bool is_wide = takes_wide_blocks(queries, call.most_segments(), gpu);
  const int lists = RowSchedule(queries, is_wide ? kWgmmaHeads : kWarpQueries, kOrderSince).lists;
  if (lists <= sms / 2 && call.most_segments() > 1) return is_wide ? kSplitWgmma : kSplit;
  return is_wide ? kWalkWgmma : kWalk;
}

}  // namespace samebits::attention
