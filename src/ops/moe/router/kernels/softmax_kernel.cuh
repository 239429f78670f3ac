// The commonest router: renormalised softmax on aligned rows, chosen by logit. Only the winners need a score.
#pragma once

#include "ops/moe/router/kernels/half_keys.cuh"
#include "ops/moe/router/kernels/select.cuh"
#include "ops/moe/router/kernels/warp_row.cuh"
#include "ops/moe/router/order.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::router {

inline constexpr int kMaxSoftmaxWarps = 16;

// Keeps the compiler from putting off an address until its use.
template <class T>
__device__ __forceinline__ void compute_now(T*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

// What lane j learns of slot j.
struct Choice {
  int expert;
  float logit;
};

template <int Count, class Half>
__device__ __forceinline__ Choice choose(const Call& call, const Half* source, int lane) {
  std::uint32_t keys[Count];
  load_keys(source, lane * Count, call.experts, keys);
  const std::uint32_t key = draw_keys(keys, call.chosen, lane);
  return {expert_in(key), logit_in<Half>(key)};
}

template <int Count>
__device__ __forceinline__ Choice choose(const Call& call, const float* source, int lane) {
  float logits[Count];
  load_logits<true>(source, DType::f32, call.experts - lane * Count, logits);
  Rank ranks[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) ranks[i] = rank_of(logits[i]);
  const int expert = select_experts(ranks, call.chosen, false, lane);
  // The row is in L1 by now.
  return {expert, lane < call.chosen ? source[expert - lane * Count] : 0.0F};
}

template <int Count, class Logit>
__global__ void __launch_bounds__(kMaxSoftmaxWarps* kWarpLanes)
    route_softmax(const __grid_constant__ Call call) {
  ptx::allow_next_kernel();
  const int lane = threadIdx.x;
  const int row = row_of_warp();
  const Logit* source = call.logits.row<const Logit>(row) + lane * Count;
  Slot slot = call.slot(row, lane);
  compute_now(source);
  compute_now(slot.id);
  compute_now(slot.weight);
  if (row >= call.rows) return;
  ptx::wait_for_prior_kernels();

  const std::uint8_t flag = call.padding_flag(row);
  const auto [expert, logit] = choose<Count>(call, source, lane);
  const bool has_slot = lane < call.chosen;
  const bool is_padding = flag != 0;
  const float largest = __shfl_sync(kAllLanes, logit, 0);
  const bool live = !is_padding && is_valid_row(largest);
  const float score = score_of(Scoring::softmax, logit, largest);
  const float chosen_sum = sum_of_lanes<Route::kMaxChosen>(has_slot ? score : 0.0F);
  // Idle lanes leave first, or their zeros would take the division's slow path.
  if (!has_slot) return;
  const float weight = weight_of(call, score, chosen_sum, 1.0F);
  slot.store(live ? expert : is_padding ? -1 : lane, live ? weight : 0.0F);
}

}  // namespace samebits::router
