// The sums of single segments in the workspace, and the kernel that merges them in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention/block.cuh"
#include "ops/attention/call.hpp"
#include "ops/attention/order.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::attention {

struct Partials {
  Partials() = default;
  Partials(const Call& call, std::byte* workspace)
      : segments(segment_count(call.max_kv_length, call.cache.head_size)),
        values(reinterpret_cast<float*>(workspace)),
        levels_and_weights(reinterpret_cast<float2*>(values + count(call) * call.cache.head_size)),
        lengths(reinterpret_cast<int*>(levels_and_weights + count(call))) {}

  static std::size_t bytes(const Call& call) {
    return count(call) * (call.cache.head_size * sizeof(float) + sizeof(float2)) + call.rows * sizeof(int);
  }

  // `query` is row * heads + head.
  [[nodiscard]] __device__ std::int64_t index(std::int64_t query, int segment) const {
    return query * segments + segment;
  }

  int segments = 0;
  float* values = nullptr;               // [rows, heads, segments, head_size]
  float2* levels_and_weights = nullptr;  // [rows, heads, segments]
  int* lengths = nullptr;                // [rows]

 private:
  static std::size_t count(const Call& call) {
    return static_cast<std::size_t>(call.rows) * call.heads *
           segment_count(call.max_kv_length, call.cache.head_size);
  }
};

// One block for each query, and a thread for each column. A warp takes 32 segments at a time: each lane works
// out the two factors of one, which leaves a multiply and an fma for each in the ordered chain.
static __global__ void __launch_bounds__(256) merge_partials(const Call call, const Partials partials) {
  ptx::allow_next_kernel();
  const int head_size = call.cache.head_size;
  const int row = static_cast<int>(blockIdx.x) / call.heads;
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  ptx::wait_for_prior_kernels();
  const int length = partials.lengths[row];
  const int segments = segment_count(max(length, 0), head_size);

  float level = kEmptyLevel;
  float weight = 0.0F;
  float value = 0.0F;
  for (int first = 0; first < segments; first += kWarpSize) {
    const std::int64_t index = partials.index(blockIdx.x, first);
    const float2 part =
        first + lane < segments ? partials.levels_and_weights[index + lane] : float2{kEmptyLevel, 0.0F};
    const float* column = partials.values + index * head_size + threadIdx.x;
    float values[kWarpSize];
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) values[i] = first + i < segments ? column[i * head_size] : 0.0F;

    float after = fmaxf(level, part.x);
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
      after = fmaxf(after, __shfl_up_sync(kAllLanes, after, lanes));
    const float previous = __shfl_up_sync(kAllLanes, after, 1);
    const float lane_factor = level_factor(lane == 0 ? level : previous, after);
    const float lane_part_factor = level_factor(part.x, after);
    level = __shfl_sync(kAllLanes, after, kWarpSize - 1);
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      if (i % 8 == 0 && first + i >= segments) break;
      const float factor = __shfl_sync(kAllLanes, lane_factor, i);
      const float part_factor = __shfl_sync(kAllLanes, lane_part_factor, i);
      weight = merge(weight, factor, __shfl_sync(kAllLanes, part.y, i), part_factor);
      value = merge(value, factor, values[i], part_factor);
    }
  }
  store_float(call.out.at(row, blockIdx.x % call.heads), call.out_dtype, threadIdx.x,
              length > 0 ? normalise(value, normaliser(level, weight)) : filler(length));
}

}  // namespace samebits::attention
