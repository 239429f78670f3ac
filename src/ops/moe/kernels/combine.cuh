// The weighted sum of a token's routes. A team takes 128 columns: it fetches eight slots side by side, so
// that their trips to memory overlap, and then each thread adds one column in slot order.
#pragma once

#include "ops/moe/kernels/packing.hpp"
#include "ops/moe/kernels/warpgroup.cuh"
#include "ops/moe/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::moe {

struct Combiner {
  static constexpr int kColumns = Team::kThreads;
  static constexpr int kSlotLanes = kColumns / kOctet;
  static constexpr int kSlots = Team::kThreads / kSlotLanes;

  alignas(16) float values[kSlots][kColumns];
  alignas(16) float weights[kSlots];

  // fetch(place, column) gives an octet of a route's FC2. All threads call it, for skipped routes too.
  template <class Fetch>
  __device__ __forceinline__ void combine(const Call& call, const Packing& packing, const Team& team,
                                          int token, int first_column, const Fetch& fetch) {
    const int width = static_cast<int>(call.out.columns);
    const int column = first_column + team.thread;
    const int lane = team.thread % kSlotLanes;
    const int turn = team.thread / kSlotLanes;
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
      Octet octet = fetch(place, first_column + lane * kOctet);
      if (call.fc2.data != nullptr && exists) {
        store_octet<false>(call.fc2.row(route), DType::f32, first_column + lane * kOctet, width,
                           place.expert >= 0 ? octet : filled_octet(0));
      }
      // Adding +0 times -0 changes nothing, not even a zero's sign.
      const bool live = exists && place.expert >= 0;
      if (!live) octet = filled_octet(-0.0F);
      if (lane == 0) weights[turn] = live ? weight : 0.0F;
      auto* target = reinterpret_cast<float4*>(&values[turn][lane * kOctet]);
      target[0] = {octet[0], octet[1], octet[2], octet[3]};
      target[1] = {octet[4], octet[5], octet[6], octet[7]};
      team.sync();
#pragma unroll
      for (int i = 0; i < kSlots; ++i) sum = fmaf(weights[i], values[i][team.thread], sum);
      team.sync();
    }
    if (column >= width) return;
    if (has_shared) sum = fmaf(shared_weight(call, gate), shared, sum);
    store_float(call.out.row(token), call.out.dtype, column, sum);
  }
};

}  // namespace samebits::moe
