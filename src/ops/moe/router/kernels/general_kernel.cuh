// Every kind of router. A warp takes a row, as warp_row.cuh draws it: scores, groups, choice, then weights.
//
// Shared memory: each warp's ranks, only while it closes groups.
// Barriers: none beyond the warp.
#pragma once

#include "ops/moe/router/kernels/warp_row.cuh"
#include "ops/moe/router/order.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::router {

inline constexpr int kGeneralWarps = 4;

template <int Count>
__device__ __forceinline__ float sum_of_softmax_scores(const float* logits, float largest) {
  if constexpr (Count == 1) {
    return score_of(Scoring::softmax, *logits, largest);
  } else {
    return sum_of_softmax_scores<Count / 2>(logits, largest) +
           sum_of_softmax_scores<Count / 2>(logits + Count / 2, largest);
  }
}

template <int Count>
__global__ void __launch_bounds__(kGeneralWarps* kWarpLanes)
    route_any(const __grid_constant__ Call call, bool vector) {
  __shared__ Rank staged[kGeneralWarps][kWarpLanes * Count];
  ptx::allow_next_kernel();
  const int lane = threadIdx.x;
  const int row = row_of_warp();
  if (row >= call.rows) return;
  ptx::wait_for_prior_kernels();

  const DType dtype = call.logits.dtype;
  const int remaining = call.experts - lane * Count;
  const bool biased = call.bias != nullptr;
  float bias[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) bias[i] = biased && i < remaining ? call.bias[lane * Count + i] : 0;
  float logits[Count];
  const std::byte* source = address_of(call.logits.row(row), dtype, lane * Count);
  if (vector) {
    load_logits<true>(source, dtype, remaining, logits);
  } else {
    load_logits<false>(source, dtype, remaining, logits);
  }
  bool is_padding = call.padding_flag(row) != 0;
  Rank ranks[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) ranks[i] = rank_of(logits[i]);
  const float largest = value_of(warp_max(ranks));
  const float row_sum =
      call.needs_row_sum() ? sum_of_lanes<kWarpLanes>(sum_of_softmax_scores<Count>(logits, largest)) : 1.0F;

  if (biased) {
    const auto rank_all = [&](Scoring scoring) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        ranks[i] = i < remaining
                       ? biased_rank(scoring, score_of(scoring, logits[i], largest), row_sum, bias[i])
                       : kClosed;
      }
    };
    // A copy for each scoring keeps its tests out of the loop.
    if (call.scoring == Scoring::softmax) rank_all(Scoring::softmax);
    if (call.scoring == Scoring::sigmoid) rank_all(Scoring::sigmoid);
    if (call.scoring == Scoring::sqrt_softplus) rank_all(Scoring::sqrt_softplus);
  }
  if (call.closes_groups()) close_groups(call, ranks, staged[threadIdx.y], lane);

  const bool has_slot = lane < call.chosen;
  int id = -1;
  if (call.is_hashed()) {
    const std::int32_t* hashed = call.hashed_ids(row);
    is_padding = is_padding || hashed == nullptr;
    if (has_slot && !is_padding) id = call.expert_or_none(hashed[lane]);
  } else {
    const int winner = select_experts(ranks, call.chosen, !biased && dtype != DType::f32, lane);
    if (has_slot) id = winner;
  }

  const bool live = !is_padding && is_valid_row(largest);
  const bool scored = live && id >= 0;
  const float score =
      scored ? score_of(call.scoring, load_float(call.logits.row(row), dtype, id), largest) : 0.0F;
  const float chosen_sum = sum_of_lanes<Route::kMaxChosen>(score);
  if (!has_slot) return;
  call.slot(row, lane).store(live         ? id
                             : is_padding ? -1
                                          : lane,
                             scored ? weight_of(call, score, chosen_sum, row_sum) : 0.0F);
}

}  // namespace samebits::router
