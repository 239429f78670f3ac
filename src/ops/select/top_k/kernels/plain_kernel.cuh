// The plain kernel: a block reads its row four times to find the k-th rank byte by byte, and once to write.
#pragma once

#include "ops/select/top_k/kernels/writer.cuh"
#include "ops/select/top_k/op.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::top_k {

inline constexpr int kPlainThreads = 1024;

static __global__ void __launch_bounds__(kPlainThreads) choose_plainly(Call call) {
  constexpr int kByteValues = 256;
  __shared__ std::uint32_t counts[kByteValues];
  __shared__ Rank kth;              // Its bytes that are known, and zeros.
  __shared__ std::uint32_t places;  // For the scores that share those bytes.
  __shared__ Writer::WarpCounts of_warps;
  const int thread = static_cast<int>(threadIdx.x);
  const unsigned row = blockIdx.x;
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const int length = call.length(row);
  if (length <= call.chosen) return call.choose_all(row, length, thread, kPlainThreads);

  if (thread == 0) {
    kth = 0;
    places = call.chosen;
  }
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (thread < kByteValues) counts[thread] = 0;
    __syncthreads();
    const Rank known = kth;
    const std::uint32_t open = places;
    for (int index = thread; index < length; index += kPlainThreads) {
      const Rank byte = (call.rank(row, index) ^ known) >> shift;
      if (byte < kByteValues) atomicAdd(&counts[byte], 1);
    }
    __syncthreads();
    if (thread < kByteValues) {
      std::uint32_t above = 0;
      for (int byte = thread + 1; byte < kByteValues; ++byte) above += counts[byte];
      if (above < open && open <= above + counts[thread]) {
        kth = known | threadIdx.x << shift;
        places = open - above;
      }
    }
    __syncthreads();
  }

  Writer writer(call.indices.row<std::int32_t>(row), places, {}, of_warps);
  for (int first = 0; first < length; first += kPlainThreads) {
    const int index = first + thread;
    const Rank rank = index < length ? call.rank(row, index) : 0;
    writer.write_tile(index, {rank > kth, rank == kth});
  }
}

}  // namespace samebits::top_k
