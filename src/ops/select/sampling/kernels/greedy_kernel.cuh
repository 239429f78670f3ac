// The kernel of the greedy choice. A cluster shares each row, since one SM alone reads a row slowly; its
// blocks meet in shared memory, so no workspace is needed.
#pragma once

#include "core/launch.cuh"
#include "core/matrix.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/select/sampling/order.hpp"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/dependent_launch.cuh"
#include "samebits/sampling.hpp"

namespace samebits::greedy {

inline constexpr int kThreads = kWarpLanes * kWarpLanes;
inline constexpr int kClusterBlocks = 8;  // The most that needs no opting in.
// A cluster then reads a vocabulary of up to 163840 in one round trip.
inline constexpr int kLoadsInFlight = 20;

struct Candidate {
  std::uint32_t rank;  // Orders like the logit, with NaN at 0 and both zeros equal.
  std::uint32_t index;
};

__device__ __forceinline__ Candidate candidate_of(const BestLogit& best) {
  constexpr std::uint32_t kSign = 0x80000000;
  const std::uint32_t bits = bits_of(best.value);
  const std::uint32_t rank = (bits & kSign) != 0 ? kSign - (bits & ~kSign) : kSign + bits;
  return {is_nan(best.value) ? 0 : rank, static_cast<std::uint32_t>(best.index)};
}

__device__ __forceinline__ Candidate best_in_warp(Candidate mine) {
  const std::uint32_t rank = __reduce_max_sync(kAllLanes, mine.rank);
  return {rank, __reduce_min_sync(kAllLanes, mine.rank == rank ? mine.index : UINT32_MAX)};
}

template <int Blocks>
__global__ void __launch_bounds__(kThreads) choose_greedily(Matrix logits, std::int32_t* ids) {
  constexpr int kStride = Blocks * kThreads;
  __shared__ Candidate of_warps[kWarpLanes];
  ptx::allow_next_kernel();
  if constexpr (Blocks > 1) ptx::cluster_arrive();
  const unsigned row = blockIdx.x / Blocks;
  const int block = blockIdx.x % Blocks;
  const int width = static_cast<int>(logits.columns);
  const float* values = logits.row<float>(row);
  ptx::wait_for_prior_kernels();

  BestLogit best;
  for (int first = block * kThreads + threadIdx.x; first < width; first += kLoadsInFlight * kStride) {
    float loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      loaded[i] = first + i * kStride < width ? (values + first)[i * kStride] : float_from_bits(kNanF32);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) best.offer(loaded[i], first + i * kStride);
  }
  Candidate winner = best_in_warp(candidate_of(best));
  if (threadIdx.x % kWarpLanes == 0) of_warps[threadIdx.x / kWarpLanes] = winner;
  __syncthreads();
  winner = best_in_warp(of_warps[threadIdx.x % kWarpLanes]);

  if constexpr (Blocks > 1) {
    __shared__ Candidate of_blocks[Blocks];
    ptx::cluster_wait();  // Block 0 has started, so its shared memory exists.
    if (threadIdx.x == 0) ptx::in_cluster_block(of_blocks, 0)[block] = winner;
    ptx::sync_cluster();
    if (block == 0) winner = best_in_warp(of_blocks[threadIdx.x % Blocks]);
  }
  if (block == 0 && threadIdx.x == 0) ids[row] = static_cast<std::int32_t>(winner.index);
}

template <int Blocks>
void launch_choice(const GreedyChoice& op, const Launch& launch) {
  launch_kernel<choose_greedily<Blocks>>(
      {.blocks = dim3(op.logits.shape[0] * Blocks), .threads = dim3(kThreads), .cluster = Blocks},
      launch.stream, as_matrix(op.logits), op.ids.as<std::int32_t>());
}

extern template void launch_choice<kClusterBlocks>(const GreedyChoice&, const Launch&);

}  // namespace samebits::greedy
