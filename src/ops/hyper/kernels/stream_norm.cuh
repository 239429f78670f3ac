// Steps 1 and 2 of a mix by one block, whose threads each hold the same vector of its streams.
#pragma once

#include "ops/hyper/op.hpp"
#include "ops/rowwise/norm/kernels/sums.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::hyper {

inline constexpr int kMaxNormThreads = HyperMix::kMaxWidth / kVecSize;

inline unsigned norm_threads(const Mix& mix) { return round_up(mix.width / kVecSize, kWarpLanes); }

// Waits for prior kernels, and calls take(stream, column, normed vector) for streams [first, first +
// Streams). Columns may lie past the width. The updated streams are stored only with `Stores`.
template <int Streams, bool Stores, class Take>
__device__ __forceinline__ void normalize_streams(const Mix& mix, unsigned row, int first, const Take& take) {
  constexpr int kMaxWarps = kMaxNormThreads / kWarpLanes;
  __shared__ float warp_sums[Streams][kMaxWarps];
  const Update& update = mix.update;
  const int column = static_cast<int>(threadIdx.x) * kVecSize;
  const bool has_y = update.y.data != nullptr;
  const auto load_weight = [&](int stream) {
    return load_raw<true>(mix.norm_weight.row(stream), mix.norm_weight.dtype, column, mix.width);
  };
  // Four streams leave no registers to hold their weights, but then many rows share them in the cache.
  constexpr bool kHoldsWeight = Streams == 1;
  RawVec8 held{};
  if (kHoldsWeight && mix.constant_weights) held = load_weight(first);
  ptx::wait_for_prior_kernels();
  if (kHoldsWeight && !mix.constant_weights) held = load_weight(first);

  Vec8 x[Streams];
  float injection[Streams];
#pragma unroll
  for (int i = 0; i < Streams; ++i) {
    x[i] = widen(load_raw<true>(update.stream(row, first + i), DType::f32, column, mix.width), DType::f32);
    injection[i] = has_y ? update.injection.row<float>(row)[first + i] : 0;
  }
  if (has_y && column < mix.width) {
    const Vec8 y =
        widen(load_raw<true>(update.y.row(row), update.y.dtype, column, mix.width), update.y.dtype);
#pragma unroll
    for (int i = 0; i < Streams; ++i) {
#pragma unroll
      for (int j = 0; j < kVecSize; ++j) x[i][j] = injected(x[i][j], injection[i], y[j]);
      if (Stores) store_vec<true>(update.stream(row, first + i), DType::f32, column, mix.width, x[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < Streams; ++i) {
    const float sum = tree_over_lanes(chain_of_squares(x[i]));
    if (threadIdx.x % kWarpLanes == 0) warp_sums[i][threadIdx.x / kWarpLanes] = sum;
  }
  __syncthreads();
  const unsigned warp = threadIdx.x % kMaxWarps;
#pragma unroll
  for (int i = 0; i < Streams; ++i) {
    const RawVec8 weight = kHoldsWeight ? held : load_weight(i);
    const float total = tree_over_lanes(warp < blockDim.x / kWarpLanes ? warp_sums[i][warp] : 0, kMaxWarps);
    const float inverse = inverse_rms(total, mix.width, mix.epsilon);
    take(first + i, column, normalized(x[i], inverse, widen(weight, mix.norm_weight.dtype)));
  }
}

}  // namespace samebits::hyper
