// The sums of single segments in the workspace, and the kernel that merges them in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
#include "ops/attention/kernels/block.cuh"
#include "ops/attention/kernels/merge.cuh"
#include "ops/attention/paged/op.hpp"
#include "ptx/dependent_launch.cuh"
#include "ptx/registers.cuh"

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

// One block for each query.
static __global__ void __launch_bounds__(kMaxMergeThreads, 4)
    merge_partials(const Call call, const Partials partials, const Divisor heads) {
  ptx::allow_next_kernel();
  const int head_size = call.cache.head_size;
  const auto query = static_cast<int>(blockIdx.x);
  const std::int64_t first = partials.index(query, 0);
  const auto* columns = ptx::computed_once_global(
      reinterpret_cast<const float2*>(partials.values + first * head_size) + threadIdx.x);
  ptx::wait_for_prior_kernels();
  const int length = partials.lengths[heads.divide(query)];
  const MergedSums total =
      merge_segments({partials.levels_and_weights + first, 1, columns, head_size / kMergedColumns},
                     segment_count(max(length, 0), head_size));
  // The sums of a row without keys are zero, so the filler can stand as its factor.
  const float factor = length > 0 ? normaliser(total.level, total.weight) : filler(length);
  store_merged(call.out.at(heads.divide(query), heads.remainder(query)), call.out_dtype,
               {normalise(total.values.x, factor), normalise(total.values.y, factor)});
}

}  // namespace samebits::attention
