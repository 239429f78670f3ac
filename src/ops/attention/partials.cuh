// The sums of single segments in the workspace, and the kernel that merges them in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention/block.cuh"
#include "ops/attention/call.hpp"
#include "ops/attention/merge.cuh"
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

// One block for each query, and a thread for each column.
static __global__ void __launch_bounds__(256, 3) merge_partials(const Call call, const Partials partials) {
  ptx::allow_next_kernel();
  const int head_size = call.cache.head_size;
  const int row = static_cast<int>(blockIdx.x) / call.heads;
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  ptx::wait_for_prior_kernels();
  const int length = partials.lengths[row];
  const int segments = segment_count(max(length, 0), head_size);
  const auto locate = [&](int segment) {
    const std::int64_t index = partials.index(blockIdx.x, segment);
    return SegmentAt<int>{partials.levels_and_weights + index, 1,
                          partials.values + index * head_size + threadIdx.x, head_size};
  };
  const auto [level, weight, value] = merge_column(segments, lane, locate, [](float) {});
  store_float(call.out.at(row, blockIdx.x % call.heads), call.out_dtype, threadIdx.x,
              length > 0 ? normalise(value, normaliser(level, weight)) : filler(length));
}

}  // namespace samebits::attention
