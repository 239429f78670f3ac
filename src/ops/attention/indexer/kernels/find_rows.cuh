// Finds the rows that a thread block serves, from the index arrays on the device.
#pragma once

#include <algorithm>

#include "ops/attention/indexer/op.hpp"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::indexer {

// With each request's rows in the window cut into groups of `most`, there are no more groups than this.
inline int max_row_groups(const Batch& batch, int most) {
  const std::int64_t rows = batch.window_end - batch.window_first;
  return static_cast<int>(
      std::clamp<std::int64_t>((rows + std::int64_t{batch.requests} * (most - 1)) / most, 1, rows));
}

struct FoundRows {
  Run request;  // It has no rows if there is no such group.
  int skipped;  // The request's rows before the group.
  // The rows that requests own, and the context of the others.
  int first_owned;
  int end_owned;
  int unowned_context;

  [[nodiscard]] __device__ bool owns(int row) const { return row >= first_owned && row < end_owned; }
};

// Counts the groups of every request, a request to a lane.
template <int GroupRows>
__device__ __forceinline__ FoundRows search_requests(const Batch& batch, int group) {
  // The loads of this many requests to a lane are in flight together.
  constexpr int kDepth = 2;
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const int first_owned = batch.qo_indptr[0];
  const int end_owned = batch.qo_indptr[batch.requests];
  Run own;
  unsigned own_group = 0;
  unsigned groups_before = 0;  // Unsigned, since it may wrap where the rows are out of order.
  bool in_order = true;
#pragma unroll 1
  for (int first = 0; first < batch.requests; first += kDepth * kWarpLanes) {
    Batch::Entry entries[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      entries[i] = batch.entry(min(first + i * kWarpLanes + lane, batch.requests - 1));
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i * kWarpLanes >= batch.requests) break;
      in_order &= entries[i].in_order;
      const bool listed = first + i * kWarpLanes + lane < batch.requests;
      const unsigned groups = listed ? ceil_div(static_cast<unsigned>(entries[i].run.rows), GroupRows) : 0;
      unsigned through_lane = groups;
#pragma unroll
      for (int step = 1; step < kWarpLanes; step *= 2) {
        const unsigned earlier = __shfl_up_sync(kAllLanes, through_lane, step);
        if (lane >= step) through_lane += earlier;
      }
      // It wraps past every count if the group belongs to an earlier request.
      const unsigned place = group - (groups_before + through_lane - groups);
      if (place < groups) {
        own = entries[i].run;
        own_group = place;
      }
      groups_before += __shfl_sync(kAllLanes, through_lane, kWarpLanes - 1);
    }
  }
  if (!__all_sync(kAllLanes, in_order)) return {.unowned_context = kInvalidRow};
  const int finder = max(__ffs(static_cast<int>(__ballot_sync(kAllLanes, own.rows > 0))) - 1, 0);
  const auto shared = [finder](int value) { return __shfl_sync(kAllLanes, value, finder); };
  return {{shared(own.request), shared(own.first_row), shared(own.rows), shared(own.first_page),
           shared(own.context)},
          shared(static_cast<int>(own_group) * GroupRows),
          first_owned,
          end_owned,
          kPaddingRow};
}

// A whole warp looks for group number `group`. Every lane gets the answer.
template <int GroupRows>
__device__ __forceinline__ FoundRows find_rows(const Batch& batch, int group) {
  // In plain decoding request i owns row i, which spares the search and its long chain of shuffles.
  if (batch.requests == batch.rows) {
    const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
    const auto misplaced_from = [&](int first) {
      const int low = min(first + lane, batch.requests);
      const int high = min(low + kWarpLanes, batch.requests);
      return (batch.qo_indptr[low] ^ low) | (batch.qo_indptr[high] ^ high);
    };
    // Outside the loop, these loads travel with those of the guess.
    int misplaced = batch.qo_indptr[0] | misplaced_from(1);
    const Run guess = batch.entry(batch.window_first + group).run;
#pragma unroll 1
    for (int first = 1 + 2 * kWarpLanes; first <= batch.requests; first += 2 * kWarpLanes) {
      misplaced |= misplaced_from(first);
    }
    if (__all_sync(kAllLanes, misplaced == 0)) return {guess, 0, 0, batch.rows, kPaddingRow};
  }
  return search_requests<GroupRows>(batch, group);
}

}  // namespace samebits::indexer
