// How a tall FC1 makes its own input. A block of rows has a share for each column group, and the multiplying
// warps of some SM gather and transform it between two tasks. So no row is transformed twice.
#pragma once

#include <cuda/atomic>

#include "ops/moe/exl3/kernels/row_phases.cuh"
#include "ops/moe/exl3/kernels/tasks.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/registers.cuh"

namespace samebits::exl3_moe {

// The finished shares of a task's block of rows. For one thread.
class Shares {
 public:
  __device__ __forceinline__ Shares(const Layer& layer, const Task& task)
      : count_(layer.packing.counters[1 + task.block]), all_(layer.fc1.column_groups.value) {}

  __device__ __forceinline__ void add_one() const { count_.fetch_add(1, cuda::memory_order_release); }
  __device__ __forceinline__ void wait_for_all() const {
    while (count_.load(cuda::memory_order_acquire) < all_) {
    }
    ptx::order_with_copies();
  }

 private:
  cuda::atomic_ref<int, cuda::thread_scope_device> count_;
  int all_;
};

// Eight lanes take a row's 128 columns, with a vector of each k-block, so the last stage needs no shuffle.
inline constexpr int kGatherLanes = exl3::kKBlockSize / kVecSize;
inline constexpr int kGatherRows = kWarpLanes / kGatherLanes;

// `count` times kGatherRows rows of a share's block from `first` on, in the 128 columns of `column`.
__device__ __forceinline__ void gather_rows(const Layer& layer, const Task& share, int first, int count,
                                            unsigned column) {
  constexpr auto kLayout = exl3::InputLayout::sorted_rows;
  const Matrix& x = layer.call.x;
  // Lanes past the last row repeat it.
  const int last = share.rows - 1;
  const int first_row = share.first_row;
  const auto token_of = [&](int rank) { return __ldcg(layer.packing.sources + first_row + min(rank, last)); };
  RawVec8 raw[2];
  const auto load = [&](int token) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      raw[i] = load_raw<true>(x.row(token), DType::f16, static_cast<int>(column) + i * exl3::kKBlockSize,
                              static_cast<int>(x.columns));
    }
  };
  int token = token_of(first);
  float units[2];
  Vec8 scales[2][2];
  RawVec8 raw_scales[2][2];
#pragma unroll
  for (const int projection : {kGate, kUp}) {
    const Transform<kGate, true> side(layer.experts, {share.expert}, projection);
    units[projection] = side.input_unit();
#pragma unroll
    for (int i = 0; i < 2; ++i) raw_scales[projection][i] = side.load_scales(column + i * exl3::kKBlockSize);
  }
  const int next = token_of(first + kGatherRows);
  load(token);
  token = next;
#pragma unroll
  for (int i = 0; i < 4; ++i) scales[i / 2][i % 2] = widen(raw_scales[i / 2][i % 2], DType::f16);
  const std::int64_t to_up = layer.experts.hidden / exl3::kKBlockSize * layer.fc1.k_block_bytes;

#pragma unroll 1
  for (int rank = first; count > 0; --count, rank += kGatherRows) {
    Vec8 low;
    Vec8 high;
    if (x.dtype == DType::bf16) {
      low = widen(raw[0], DType::bf16);
      high = widen(raw[1], DType::bf16);
    } else {
      low = widen(raw[0], DType::f16);
      high = widen(raw[1], DType::f16);
    }
    if (count > 1) load(token);
    token = token_of(rank + 2 * kGatherRows);
    const int own = min(rank, last);
    std::byte* target = input_place(layer.fc1, {0, first_row + own, own}, column);
#pragma unroll
    for (const int projection : {kGate, kUp}) {
      Vec8 sums = exl3::start_input<kLayout>(low, scales[projection][0]);
      Vec8 differences = exl3::start_input<kLayout>(high, scales[projection][1]);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) exl3::butterfly(sums[i], differences[i]);
      *reinterpret_cast<uint4*>(target) = exl3::finish_input<kLayout>(sums, units[projection]);
      *reinterpret_cast<uint4*>(target + layer.fc1.k_block_bytes) =
          exl3::finish_input<kLayout>(differences, units[projection]);
      target += to_up;
    }
  }
}

// For all multiplying warps. Steps count down the rows first, so that a warp keeps its scales.
__device__ __forceinline__ void gather_share(const Layer& layer, const Task& share) {
  constexpr int kWarps = kTaskColumns / exl3::kTileSize;
  const unsigned thread = ptx::computed_once(threadIdx.x);
  const int warp = uniform(static_cast<int>(thread / kWarpLanes));
  const int down = ceil_div(uniform(share.rows), kGatherRows);
  const int steps = down * layer.hidden_blocks.value;
  const Divisor& shares = layer.fc1.column_groups;
  const int in_share = shares.divide(steps + shares.value - 1);
  const int start = uniform(share.first_column) / kTaskColumns * in_share;
  const int first = start + in_share * warp / kWarps;
  int left = min(start + in_share * (warp + 1) / kWarps, steps) - first;
  int block = first / down;
#pragma unroll 1
  for (int step = first - block * down; left > 0; step = 0, ++block) {
    const int count = min(left, down - step);
    gather_rows(layer, share, step * kGatherRows + static_cast<int>(thread % kWarpLanes / kGatherLanes),
                count, block * exl3::kHadamardSize + thread % kGatherLanes * kVecSize);
    left -= count;
  }
}

}  // namespace samebits::exl3_moe
