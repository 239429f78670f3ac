// The norm of a long row by one block or one cluster, without and with the FP8 quantizer. The row stays in
// registers, and the order's tree is cut by level.
//
//   thread: a chain of 8 squares --> warp: the tree over 256 columns --> every warp: the tree over all runs
//
// Shared memory: [a sum for each run of 256 columns] [`landed`].
// Barriers: one __syncthreads() between the posting of the sums and the top of the tree. In a cluster each
// warp sends its sum to every block instead, and `landed` counts the bytes; the cluster's barrier at the
// start says that all blocks are ready for them.
#pragma once

#include "core/carve_out.hpp"
#include "core/launch.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/norm/kernels/fragment.cuh"
#include "ops/rowwise/quantize/kernels/quantize.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/registers.cuh"
#include "ptx/send_word.cuh"

namespace samebits::norm {

inline constexpr int kWarpColumns = kWarpLanes * kVecSize;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kMaxClusterBlocks = 8;
inline constexpr unsigned kMaxClusterRows = 65536;

// The schedules.
struct Block {
  static constexpr int kVecs = 1;  // Of a thread.
  static constexpr bool kVector = true;
  static constexpr bool kResidual = false;  // For latency, where x and any delta are f32 matrices.
  static constexpr bool kCluster = false;
};
struct BlockTwoVecs : Block {
  static constexpr int kVecs = 2;
};
struct BlockScalar : BlockTwoVecs {
  static constexpr bool kVector = false;
};
struct ResidualBlock : Block {
  static constexpr bool kResidual = true;
};
// One SM's path to L2 is too narrow for a wide row.
struct ResidualCluster : ResidualBlock {
  static constexpr bool kCluster = true;
};

static_assert(BlockScalar::kVecs * kMaxThreads * kVecSize == kMaxNormWidth, "it must take every row");

// `block_columns` is how much of a row each block of a cluster takes.
template <class Schedule>
bool takes(const NormOperands& op, int block_columns = 0) {
  if (op.width > Schedule::kVecs * kMaxThreads * kVecSize) return false;
  if (Schedule::kVector && !whole_aligned_vecs(op.width, op.x, op.delta, op.weight, op.out)) return false;
  if (Schedule::kResidual && (op.x.dtype != DType::f32 || op.delta.dtype != DType::f32 || op.heads > 1))
    return false;
  if constexpr (Schedule::kCluster) {
    const int blocks = ceil_div(op.width, block_columns);
    return blocks > 1 && blocks <= kMaxClusterBlocks && op.rows <= kMaxClusterRows;
  } else {
    return true;
  }
}

template <class Schedule>
Grid grid_of(const NormOperands& op, int block_columns) {
  const int columns = Schedule::kCluster ? block_columns : op.width;
  const unsigned blocks = ceil_div(op.width, columns);
  return {.blocks = dim3(op.rows * blocks),
          .threads = dim3(ceil_div(columns, Schedule::kVecs * kWarpColumns) * kWarpLanes),
          .shared_bytes = Schedule::kResidual ? kSharedBytesBesideGemm : 0,
          .cluster = blocks};
}

// The top of the tree. Each warp posts the sums of its runs of 256 columns to every block of the row.
template <class Schedule>
class RowSum {
 public:
  struct Shared {
    alignas(16) float sums[Schedule::kVecs * kWarpLanes];
    ptx::Barrier landed;
  };

  // `thread` counts through the row's `blocks` blocks.
  __device__ __forceinline__ RowSum(Shared& shared, unsigned thread, unsigned blocks)
      : shared_(shared),
        warp_(thread / kWarpLanes),
        warps_(blocks * blockDim.x / kWarpLanes),
        blocks_(blocks) {
#pragma unroll
    for (int i = 0; i < Schedule::kVecs; ++i) {
      const unsigned run = i * kWarpLanes + threadIdx.x;
      if (threadIdx.x < kWarpLanes && run >= Schedule::kVecs * warps_) shared.sums[run] = 0;
    }
    if constexpr (Schedule::kCluster) {
      if (threadIdx.x == 0) {
        shared.landed.init(1);
        ptx::publish_barriers();
      }
      __syncthreads();
      ptx::cluster_arrive();
      if (threadIdx.x == 0) shared.landed.arrive_expecting(warps_ * sizeof(float));
      const unsigned block = min(lane(), blocks - 1);
      target_ = ptx::computed_once(ptx::cluster_address(&shared.sums[warp_], block));
      target_barrier_ = ptx::computed_once(ptx::cluster_address(&shared.landed, block));
      ptx::cluster_wait();
    }
  }

  __device__ __forceinline__ void post(int vec, float chain) const {
    const float sum = tree_over_lanes(chain);
    if constexpr (Schedule::kCluster) {
      if (lane() < blocks_) ptx::send_word_to_block(target_, sum, target_barrier_);
    } else if (lane() == 0) {
      shared_.sums[vec * warps_ + warp_] = sum;
    }
  }

  // Every thread waits for all that is sent to its block, so no block ends while it is still a target.
  [[nodiscard]] __device__ __forceinline__ float total() const {
    if constexpr (Schedule::kCluster) {
      shared_.landed.wait(0);
    } else {
      __syncthreads();
    }
    // An addition is far quicker than a shuffle, so each lane does three levels alone.
    constexpr int kLanes = Schedule::kVecs * kWarpLanes / kVecSize;
    const auto* quads = reinterpret_cast<const float4*>(shared_.sums) + lane() % kLanes * 2;
    const auto tree = [](float4 quad) { return (quad.x + quad.y) + (quad.z + quad.w); };
    return tree_over_lanes(tree(quads[0]) + tree(quads[1]), kLanes);
  }

 private:
  static __device__ __forceinline__ unsigned lane() { return threadIdx.x % kWarpLanes; }

  Shared& shared_;
  unsigned warp_;
  unsigned warps_;
  unsigned blocks_;
  std::uint32_t target_ = 0;
  std::uint32_t target_barrier_ = 0;
};

// A thread's part of a row. Make it before the wait for prior kernels, and call inverse() after.
template <class Schedule>
class LongRow {
 public:
  static constexpr int kVecs = Schedule::kVecs;
  using Shared = typename RowSum<Schedule>::Shared;

  __device__ __forceinline__ LongRow(const NormOperands& op, Shared& shared)
      : op_(op), sum_(shared, thread(), Schedule::kCluster ? ptx::cluster_blocks() : 1) {
    if constexpr (Schedule::kResidual) {
      // They are so already, but now the compiler knows it.
      op_.x.dtype = op_.delta.dtype = DType::f32;
      op_.heads = 1;
    }
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      fragments_[i].place(op_, row(), column(i));
      if (row() == 0) fragments_[i].prefetch_weight();
    }
  }

  static __device__ __forceinline__ unsigned row() {
    return Schedule::kCluster ? ptx::cluster_index() : blockIdx.x;
  }
  static __device__ __forceinline__ int column(int vec) { return (vec * blockDim.x + thread()) * kVecSize; }

  // Updates the residual, and returns 1 / rms.
  __device__ __forceinline__ float inverse() {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) fragments_[i].start_loads(op_);
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      sum_.post(i, fragments_[i].add_and_sum(op_));
      fragments_[i].store_residual(op_);
    }
    return inverse_rms(sum_.total(), op_.width, op_.epsilon);
  }

  [[nodiscard]] __device__ __forceinline__ Vec8 result(int vec, float inverse) const {
    return fragments_[vec].result(op_, inverse);
  }
  __device__ __forceinline__ void store(int vec, const Vec8& result, DType dtype) const {
    fragments_[vec].store(result, dtype);
  }

 private:
  static __device__ __forceinline__ unsigned thread() {
    return (Schedule::kCluster ? ptx::rank_in_cluster() * blockDim.x : 0) + threadIdx.x;
  }

  NormOperands op_;
  RowSum<Schedule> sum_;
  NormFragment<Schedule::kVector, Schedule::kResidual> fragments_[kVecs];
};

template <class Schedule>
__global__ void __launch_bounds__(kMaxThreads) normalize_long_row(NormOperands op) {
  __shared__ typename LongRow<Schedule>::Shared shared;
  ptx::allow_next_kernel();
  LongRow<Schedule> row(op, shared);
  ptx::wait_for_prior_kernels();

  const float inverse = row.inverse();
#pragma unroll
  for (int i = 0; i < Schedule::kVecs; ++i) row.store(i, row.result(i, inverse), op.out.dtype);
}

// Half a warp holds a group.
template <class Schedule>
__global__ void __launch_bounds__(kMaxThreads)
    normalize_and_quantize(NormOperands op, QuantizedRows quantized) {
  __shared__ typename LongRow<Schedule>::Shared shared;
  ptx::allow_next_kernel();
  LongRow<Schedule> row(op, shared);
  GroupLane<kGroupVecs, Schedule::kVector> lane;
  if (Schedule::kResidual) lane.place(quantized, row.row(), row.column(0));
  ptx::wait_for_prior_kernels();

  const float inverse = row.inverse();
#pragma unroll
  for (int i = 0; i < Schedule::kVecs; ++i) {
    if (!Schedule::kResidual) lane.place(quantized, row.row(), row.column(i));
    const Vec8 result = row.result(i, inverse);
    const auto finish = [&](DType dtype) {
      if (op.out.data != nullptr) row.store(i, result, dtype);
      const RawVec8 raw[] = {narrowed(result, dtype)};
      lane.quantize(raw, dtype);
    };
    // One test of the type, and not one in each step.
    __builtin_expect(op.out.dtype == DType::bf16, 1) ? finish(DType::bf16) : finish(DType::f16);
  }
}

template <class Schedule>
void launch_plain(const NormOperands& op, int block_columns, Stream stream) {
  launch_kernel<normalize_long_row<Schedule>>(grid_of<Schedule>(op, block_columns), stream, op);
}

template <class Schedule>
void launch_quantizing(const NormOperands& op, const QuantizedRows& quantized, int block_columns,
                       Stream stream) {
  launch_kernel<normalize_and_quantize<Schedule>>(grid_of<Schedule>(op, block_columns), stream, op,
                                                  quantized);
}

extern template void launch_plain<ResidualCluster>(const NormOperands&, int, Stream);
extern template void launch_quantizing<ResidualCluster>(const NormOperands&, const QuantizedRows&, int,
                                                        Stream);

}  // namespace samebits::norm
