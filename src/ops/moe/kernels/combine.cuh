// The weighted sum of a token's routes. A warpgroup takes 128 columns: it fetches eight slots side by side,
// so that their trips to memory overlap, and then each thread adds one column in slot order.
#pragma once

#include "ops/moe/kernels/packing.hpp"
#include "ops/moe/kernels/warpgroup.cuh"
#include "ops/moe/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::moe {

struct Combiner {
  static constexpr int kColumns = Warpgroup::kThreads;
  static constexpr int kSlotLanes = kColumns / kVecSize;
  static constexpr int kSlots = Warpgroup::kThreads / kSlotLanes;

  alignas(16) float values[kSlots][kColumns];
  alignas(16) float weights[kSlots];

  // fetch(place, column) gives a vector of a route's FC2. All threads call it, for skipped routes too.
  template <class Fetch>
  __device__ __forceinline__ void combine(const Call& call, const Packing& packing,
                                          const Warpgroup& warpgroup, int token, int first_column,
                                          const Fetch& fetch) {
    const int width = static_cast<int>(call.out.columns);
    const int column = first_column + warpgroup.thread;
    const int lane = warpgroup.thread % kSlotLanes;
    const int turn = warpgroup.thread / kSlotLanes;
    const bool has_shared = call.shared.data != nullptr && column < width;
    const float shared = has_shared ? load_float(call.shared.row(token), call.shared.dtype, column) : 0.0F;
    const float gate = shared_gate_of(call, token);
    float sum = 0;
#pragma unroll 1
    for (int first_slot = 0; first_slot < call.slots.value; first_slot += kSlots) {
      const bool exists = first_slot + turn < call.slots.value;
      const int slot = exists ? first_slot + turn : first_slot;
      const int route = token * call.slots.value + slot;
      const RoutePlace place = packing.places[route];
      const float weight = call.weight_of(token, slot);
      Vec8 vec = fetch(place, first_column + lane * kVecSize);
      if (call.fc2.data != nullptr && exists) {
        store_vec<false>(call.fc2.row(route), DType::f32, first_column + lane * kVecSize, width,
                         place.expert >= 0 ? vec : filled_vec(0));
      }
      // Adding +0 times -0 changes nothing, not even a zero's sign.
      const bool live = exists && place.expert >= 0;
      if (!live) vec = filled_vec(-0.0F);
      if (lane == 0) weights[turn] = live ? weight : 0.0F;
      auto* target = reinterpret_cast<float4*>(&values[turn][lane * kVecSize]);
      target[0] = {vec[0], vec[1], vec[2], vec[3]};
      target[1] = {vec[4], vec[5], vec[6], vec[7]};
      warpgroup.sync();
#pragma unroll
      for (int i = 0; i < kSlots; ++i) sum = fmaf(weights[i], values[i][warpgroup.thread], sum);
      warpgroup.sync();
    }
    if (column >= width) return;
    if (has_shared) sum = fmaf(shared_weight(call, gate), shared, sum);
    store_float(call.out.row(token), call.out.dtype, column, sum);
  }
};

}  // namespace samebits::moe
