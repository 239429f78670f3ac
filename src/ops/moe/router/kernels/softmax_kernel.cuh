// The commonest router: renormalised softmax on aligned rows, chosen by logit. Only the winners need a score.
// A warp takes a row, as warp_row.cuh draws it, with no shared memory and no barrier.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "ops/moe/router/kernels/warp_row.cuh"
#include "ops/moe/router/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/target.cuh"

namespace samebits::router {

// A 16-bit logit's key has its rank above, and 0xFFFF - expert below. Ranks are made two at a time: this is
// rank_of() on both halves of a word.
template <class Half>
__device__ __forceinline__ std::uint32_t ranks_of_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<Half, Bf16>) {
#if SAMEBITS_HOPPER_CODE
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
#else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3F803F80), "r"(0));  // Times one, plus zero.
#endif
  } else {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  }
  std::uint32_t signs;  // Each half is filled with its sign bit.
  asm("prmt.b32 %0, %1, 0, 0xBB99;" : "=r"(signs) : "r"(pair));
  return pair ^ (signs | 0x80008000);
}

// Like load_logits() with Vector, for the experts from `first` on.
template <class Half, int Count>
__device__ __forceinline__ void load_keys(const Half* source, int first, int experts,
                                          std::uint32_t (&keys)[Count]) {
  constexpr std::uint32_t kBothHalves = 0x10001;
  constexpr std::uint32_t kPastTheEnd = (std::is_same_v<Half, Bf16> ? 0xFF80U : 0xFC00U) * kBothHalves;
  std::uint32_t pairs[Count / 2];
#pragma unroll
  for (int i = 0; i < Count; i += kVecSize) {
    uint4 vec{kPastTheEnd, kPastTheEnd, kPastTheEnd, kPastTheEnd};
    if (first + i < experts) vec = *reinterpret_cast<const uint4*>(source + i);
    std::memcpy(pairs + i / 2, &vec, sizeof vec);
  }
  const std::uint32_t first_indices = 0xFFFEFFFF - first * kBothHalves;
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const std::uint32_t ranks = ranks_of_pair<Half>(pairs[i / 2]);
    const std::uint32_t indices = first_indices - i * kBothHalves;
    keys[i] = __byte_perm(ranks, indices, 0x1054);
    keys[i + 1] = __byte_perm(ranks, indices, 0x3276);
  }
}

__device__ __forceinline__ int expert_in(std::uint32_t key) { return static_cast<int>(~key & 0xFFFF); }

template <class Half>
__device__ __forceinline__ float logit_in(std::uint32_t key) {
  return widen(Half{static_cast<std::uint16_t>(bits_of(value_of(key)) >> 16)});
}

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

// For a whole warp: lane j calls take(expert, weight) if there is a slot j. `source` is its first logit.
template <int Count, class Logit, class Take>
__device__ __forceinline__ void choose_by_softmax(const Call& call, const Logit* source,
                                                  std::uint8_t padding_flag, int lane, const Take& take) {
  const auto [expert, logit] = choose<Count>(call, source, lane);
  const bool has_slot = lane < call.chosen;
  const bool is_padding = padding_flag != 0;
  const float largest = __shfl_sync(kAllLanes, logit, 0);
  const bool live = !is_padding && is_valid_row(largest);
  const float score = score_of(Scoring::softmax, logit, largest);
  const float chosen_sum = sum_of_lanes<Route::kMaxChosen>(has_slot ? score : 0.0F);
  // Idle lanes leave first, or their zeros would take the division's slow path.
  if (!has_slot) return;
  const float weight = weight_of(call, score, chosen_sum, 1.0F);
  take(live ? expert : is_padding ? -1 : lane, live ? weight : 0.0F);
}

// The expert of that alone, for a row that is no padding.
template <int Count, class Logit>
__device__ __forceinline__ int choose_id(const Call& call, const Logit* source, int lane) {
  const auto [expert, logit] = choose<Count>(call, source, lane);
  return is_valid_row(__shfl_sync(kAllLanes, logit, 0)) ? expert : lane;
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

  choose_by_softmax<Count>(call, source, call.padding_flag(row), lane,
                           [&](int expert, float weight) { slot.store(expert, weight); });
}

}  // namespace samebits::router
