// The commonest router: renormalised softmax on aligned rows, chosen by logit. Only the winners need a score.
#pragma once

#include "ops/router/order.hpp"
#include "ops/router/select.cuh"
#include "ops/router/warp_row.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::router {

inline constexpr int kMaxSoftmaxWarps = 16;

// Keeps the compiler from putting off an address until its use.
template <class T>
__device__ __forceinline__ void compute_now(T*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

template <int Count, DType Type>
__global__ void __launch_bounds__(kMaxSoftmaxWarps* kWarpLanes)
    route_softmax(const __grid_constant__ Call call) {
  constexpr bool kFrom16Bits = Type != DType::f32;
  ptx::allow_next_kernel();
  const int lane = threadIdx.x;
  const int row = row_of_warp();
  const std::byte* source = address_of(call.logits.row(row), Type, lane * Count);
  Slot slot = call.slot(row, lane);
  compute_now(source);
  compute_now(slot.id);
  compute_now(slot.weight);
  if (row >= call.rows) return;
  ptx::wait_for_prior_kernels();

  float logits[Count];
  load_logits<true>(source, Type, call.experts - lane * Count, logits);
  const bool is_padding = call.is_flagged(row);
  Rank ranks[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) ranks[i] = rank_of(logits[i]);
  const Winner winner = select_experts(ranks, call.chosen, kFrom16Bits, lane);

  const bool has_slot = lane < call.chosen;
  const float logit =
      kFrom16Bits ? winner.leading_bits : call.logits.row<const float>(row)[has_slot ? winner.expert : 0];
  const float largest = __shfl_sync(kAllLanes, logit, 0);
  const bool live = !is_padding && is_valid_row(largest);
  const float score = score_of(Scoring::softmax, logit, largest);
  const float chosen_sum = sum_of_lanes<Route::kMaxChosen>(has_slot ? score : 0.0F);
  // Idle lanes leave first, or their zeros would take the division's slow path.
  if (!has_slot) return;
  const float weight = weight_of(call, score, chosen_sum, 1.0F);
  slot.store(live ? winner.expert : is_padding ? -1 : lane, live ? weight : 0.0F);
}

}  // namespace samebits::router
