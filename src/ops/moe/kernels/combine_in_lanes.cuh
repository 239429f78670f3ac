// The weighted sum of a token's routes where there are many tokens. A thread adds all slots of one vector, so
// nothing passes through shared memory, and no lane idles whatever the count of slots.
#pragma once

#include <utility>

#include "core/launch.cuh"
#include "ops/moe/kernels/packing.hpp"
#include "ops/moe/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::moe {

// A warp takes 256 columns of a token.
struct LaneCombiner {
  static constexpr int kThreads = 128;
  static constexpr int kWarps = kThreads / kWarpLanes;
  static constexpr int kWarpColumns = kWarpLanes * kVecSize;

  // It goes with the tall tiles.
  static bool takes(const Call& call, const Packing& packing) {
    return packing.block_rows.value >= 128 && call.slots.value <= kWarpLanes && call.fc2.data == nullptr &&
           call.out.columns % kWarpColumns == 0 &&
           whole_aligned_vecs(call.out.columns, call.out, call.shared);
  }

  explicit LaneCombiner(const Call& call)
      : warps_per_token(Divisor::of(static_cast<int>(call.out.columns) / kWarpColumns)) {}

  [[nodiscard]] unsigned blocks(const Call& call) const {
    return ceil_div(call.tokens() * warps_per_token.value, kWarps);
  }

  // start(place, column) begins the loads of a vector of a route's FC2, and returns a function that gives it.
  // A whole warp calls the first, for skipped routes too, and `AtOnce` times before the second.
  template <int AtOnce = 2, class Start>
  __device__ __forceinline__ void combine(const Call& call, const Packing& packing,
                                          const Start& start) const {
    const int warp = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarpLanes);
    const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
    const int token = warps_per_token.divide(warp);
    if (token >= call.tokens()) return;
    const int column = warps_per_token.remainder(warp) * kWarpColumns + lane * kVecSize;
    const int width = static_cast<int>(call.out.columns);
    const int slots = call.slots.value;
    const RoutePlace own = packing.places[token * slots + min(lane, slots - 1)];
    const float own_weight = call.weight_of(token, min(lane, slots - 1));
    const bool has_shared = call.shared.data != nullptr;
    const RawVec8 shared =
        load_raw<true>(call.shared.row(token), call.shared.dtype, column, has_shared ? width : 0);
    const float gate = shared_gate_of(call, token);

    Vec8 sum = filled_vec(0);
    const auto place_of = [&](int slot) {
      const int expert = __shfl_sync(kAllLanes, own.expert, slot);
      const int row = __shfl_sync(kAllLanes, own.row, slot);
      return slot < slots && expert >= 0 ? RoutePlace{expert, row, 0} : RoutePlace{-1, 0, 0};
    };
    const auto add = [&](float weight, const Vec8& vec) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) sum[i] = fmaf(weight, vec[i], sum[i]);
    };
#pragma unroll 1
    for (int first = 0; first < slots; first += AtOnce) {
      [&]<int... Turn>(std::integer_sequence<int, Turn...>) {
        const RoutePlace places[] = {place_of(first + Turn)...};
        const decltype(start(own, column)) started[] = {start(places[Turn], column)...};
        ((places[Turn].expert >= 0 ? add(__shfl_sync(kAllLanes, own_weight, first + Turn), started[Turn]())
                                   : void()),
         ...);
      }
      (std::make_integer_sequence<int, AtOnce>());
    }
    if (has_shared) add(shared_weight(call, gate), widen(shared, call.shared.dtype));
    store_vec<true>(call.out.row(token), call.out.dtype, column, width, sum);
  }

  Divisor warps_per_token;
};

}  // namespace samebits::moe
