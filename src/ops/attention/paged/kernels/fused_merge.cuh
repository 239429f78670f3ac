// The merge of a split attention, alone or with the gate and the quantizer as its epilogue. One block for
// each query.
#pragma once

#include "ops/attention/paged/kernels/paged_kernel.cuh"

namespace samebits::attention {

// For the whole block. It is right unless the tables are out of order. They are settled by the time that
// attend_to_pages lets a merge start.
__device__ __forceinline__ int guess_length(const Call& call, int row) {
  __shared__ int guess;
  if (threadIdx.x == 0) guess = kPaddingRow;
  __syncthreads();
#pragma unroll 1
  for (auto index = static_cast<int>(threadIdx.x); index < call.requests;
       index += static_cast<int>(blockDim.x)) {
    const Request request = call.request(index);
    if (call.rows_in_order(index) && row >= request.first_row && row - request.first_row < request.rows)
      guess = call.length(request, row - request.first_row);
  }
  __syncthreads();
  return guess;
}

// The sums' loads start from a guess of the length, so that they need not wait for the true one.
__device__ __forceinline__ MergedSums merge_query(const Segments& segments, int head_size, int guess,
                                                  int length) {
#pragma unroll 1
  for (;; guess = length) {
    const MergedSums total = merge_segments(segments, segment_count(max(guess, 0), head_size));
    if (guess == length) return total;
  }
}

__device__ __forceinline__ Segments segments_of(const Partials& partials, int query, int head_size) {
  const std::int64_t first = partials.index(query, 0);
  return {ptx::hoisted(partials.levels_and_weights + first), 1,
          ptx::hoisted(reinterpret_cast<const float2*>(partials.values + first * head_size) + threadIdx.x),
          head_size / kMergedColumns};
}

inline constexpr int kMergesPerSm = 4;

static __global__ void __launch_bounds__(kMaxMergeThreads, kMergesPerSm)
    merge_partials(const Call call, const Partials partials, const Divisor heads) {
  ptx::allow_next_kernel();
  const auto query = static_cast<int>(blockIdx.x);
  const int row = heads.divide(query);
  const Segments segments = segments_of(partials, query, call.cache.head_size);
  std::byte* out = ptx::hoisted(call.out.at(row, heads.remainder(query)));
  const int guess = guess_length(call, row);
  ptx::wait_for_prior_kernels();
  const int length = __ldcg(partials.lengths + row);
  const MergedSums total = merge_query(segments, call.cache.head_size, guess, length);
  const float factor = output_factor(length, total.level, total.weight);
  store_merged(out, call.out_dtype, {normalise(total.values.x, factor), normalise(total.values.y, factor)});
}

template <class Half>
__device__ __forceinline__ float2 widen_pair(std::uint32_t pair) {
  return {widen(Half{static_cast<std::uint16_t>(pair)}), widen(Half{static_cast<std::uint16_t>(pair >> 16)})};
}

// Two warps hold a group. `column` counts across the heads.
__device__ __forceinline__ void quantize_pair(const QuantizedRows& rows, int row, int column, float2 pair,
                                              bool stores) {
  __shared__ std::uint32_t largest[kMaxMergeThreads / kWarpSize];
  const unsigned warp = threadIdx.x / kWarpSize;
  const std::uint32_t own = __reduce_max_sync(kAllLanes, max(magnitude_bits(pair.x), magnitude_bits(pair.y)));
  if (threadIdx.x % kWarpSize == 0) largest[warp] = own;
  __syncthreads();
  const float scale = fp8_scale(max(own, largest[warp ^ 1]), rows.ue8m0);
  const float reciprocal = 1.0F / scale;
  const std::uint16_t bytes = narrow_fp8_pair(corrected_quotient(pair.x, scale, reciprocal),
                                              corrected_quotient(pair.y, scale, reciprocal));
  if (stores && column % kFp8Block == 0) rows.scale.row<float>(row)[column / kFp8Block] = scale;
  if (stores) rows.q.row<std::uint16_t>(row)[column / 2] = bytes;
}

// A grid that starts early `rehearses`: it runs once before the wait and stores nothing. Otherwise fetching
// the instructions takes as long as running them.
template <class Half>
__global__ void __launch_bounds__(kMaxMergeThreads, kMergesPerSm)
    merge_with_epilogue(const Call call, const Partials partials, const Divisor heads,
                        const Epilogue epilogue, bool rehearses) {
  ptx::allow_next_kernel();
  const int head_size = call.cache.head_size;
  const auto query = static_cast<int>(blockIdx.x);
  const int row = heads.divide(query);
  const int head = heads.remainder(query);
  const Segments segments = segments_of(partials, query, head_size);
  const auto* own_gates = reinterpret_cast<const std::uint32_t*>(epilogue.gate_of(row, head)) + threadIdx.x;
  const int guess = guess_length(call, row);
#pragma unroll 1
  for (int pass = rehearses ? 0 : 1; pass < 2; ++pass) {
    const bool is_real = pass == 1;
    if (is_real) ptx::wait_for_prior_kernels();
    const int length = is_real ? __ldcg(partials.lengths + row) : guess;
    const std::uint32_t gates = epilogue.gates() ? __ldcg(own_gates) : 0;
    const MergedSums total = merge_query(segments, head_size, guess, length);
    const float factor = output_factor(length, total.level, total.weight);
    const std::uint32_t attended =
        narrow_pair<Half>(normalise(total.values.x, factor), normalise(total.values.y, factor));
    std::uint32_t result = attended;
    if (epilogue.gates()) {
      const float2 values = widen_pair<Half>(attended);
      const float2 gate = widen_pair<Half>(gates);
      result =
          narrow_pair<Half>(values.x * elementary::sigmoid(gate.x), values.y * elementary::sigmoid(gate.y));
    }
    if (is_real)
      reinterpret_cast<std::uint32_t*>(call.out.at(row, head))[threadIdx.x] =
          epilogue.quantizes() ? attended : result;
    if (epilogue.quantizes()) {
      quantize_pair(epilogue.quantized, row,
                    head * head_size + static_cast<int>(threadIdx.x) * kMergedColumns,
                    widen_pair<Half>(result), is_real);
    }
    __syncthreads();
  }
}

}  // namespace samebits::attention
