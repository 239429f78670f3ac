// A token's routes, for kernels that take each route on its own and so need no packing.
#pragma once

#include "ops/moe/call.hpp"
#include "ops/moe/router/kernels/softmax_kernel.cuh"

namespace samebits::moe {

struct OwnRoute {
  int expert;  // -1 if the route is skipped.
  float weight;
};

// For a whole warp: lane j gets slot j, of at most 32. If `routing` has logits, the warp chooses from them,
// which is quicker than a launch, and stores what it chose if it `publishes`.
__device__ __forceinline__ OwnRoute own_route(const Call& call, const router::Call& routing, int token,
                                              bool publishes = false) {
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const int slot = min(lane, call.slots.value - 1);
  if (routing.logits.data == nullptr) return {call.expert_of(token, slot), call.weight_of(token, slot)};

  const float* logits = routing.logits.row<const float>(token);
  OwnRoute own{};
  const auto keep = [&](int expert, float weight) { own = {expert, weight}; };
  routing.experts <= 8 * kWarpLanes
      ? router::choose_by_softmax<8>(routing, logits + lane * 8, 0, lane, keep)
      : router::choose_by_softmax<16>(routing, logits + lane * 16, 0, lane, keep);
  if (publishes && lane < routing.chosen) routing.slot(token, lane).store(own.expert, own.weight);
  const int choice = call.pieces.divide(slot);
  return {call.expert_in(__shfl_sync(kAllLanes, own.expert, choice), slot),
          __shfl_sync(kAllLanes, own.weight, choice)};
}

// The expert of that alone, for a kernel that has yet to wait for prior ones.
__device__ __forceinline__ int expert_after_wait(const Call& call, const router::Call& routing, int token) {
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const int slot = min(lane, call.slots.value - 1);
  ptx::wait_for_prior_kernels();
  if (routing.logits.data == nullptr) return call.expert_of(token, slot);
  const float* logits = routing.logits.row<const float>(token);
  const int id = routing.experts <= 8 * kWarpLanes ? router::choose_id<8>(routing, logits + lane * 8, lane)
                                                   : router::choose_id<16>(routing, logits + lane * 16, lane);
  return call.expert_in(__shfl_sync(kAllLanes, id, call.pieces.divide(slot)), slot);
}

}  // namespace samebits::moe
