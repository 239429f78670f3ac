// The tasks of the product on wgmma, and what becomes of a task's sums: segments are added in order, and then
// stored as partials or as output.
#pragma once

#include "core/divisor.hpp"
#include "core/tensor_map.cuh"
#include "ops/gemm/exl3/kernels/hadamard.cuh"
#include "ops/gemm/exl3/kernels/problem.hpp"
#include "ptx/barrier.cuh"
#include "ptx/bulk_prefetch.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/registers.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::exl3 {

inline constexpr int kMathThreads = 2 * ptx::kWarpgroupThreads;
inline constexpr int kMathWarps = kMathThreads / 32;  // One for each tile column.
inline constexpr int kKBlockRowBytes = kKBlockSize * sizeof(F16);

struct TileParams {
  CUtensorMap input;
  CUtensorMap trellis;  // For a mainloop that stages the weights.
  Weights weights;
  Segments segments;
  Side out;
  float* partials;
  // Tasks count through the row tiles, then the blocks of columns, then the segments if they are split.
  Divisor row_tiles;
  Divisor column_blocks;
  int tasks;
  int blocks;
  int first_block = 0;
};

// A tile of rows by 128 columns, over one segment or all.
struct TileTask {
  int first_row;
  int column_block;
  int first_k_block;
  int end_k_block;
  int segment;

  __device__ __forceinline__ TileTask(const TileParams& p, int task, int rows) {
    const int rest = p.row_tiles.divide(task);
    first_row = (task - rest * p.row_tiles.value) * rows;
    segment = p.column_blocks.divide(rest);
    column_block = rest - segment * p.column_blocks.value;
    first_k_block = segment * p.segments.k_blocks;
    end_k_block = p.partials != nullptr ? min(p.weights.k_blocks, first_k_block + p.segments.k_blocks)
                                        : p.weights.k_blocks;
  }
};

// All math threads call each member together.
template <int Rows>
class TileSums {
 public:
  using Sums = ptx::Fragment<Rows>;
  using Totals = float[Rows * kHadamardSize];  // In shared memory.

  __device__ __forceinline__ TileSums(const TileParams& p, Totals& totals, int warp)
      : p_(p), totals_(totals), warp_(warp) {}

  [[nodiscard]] __device__ __forceinline__ Sums& of_segment() { return sums_; }

  // Before the segment that starts at `first_k_block`, this moves the sums of the one before into the totals.
  __device__ __forceinline__ void make_room(const TileTask& task, int first_k_block) {
    if (first_k_block == task.first_k_block) return;
    if (first_k_block > p_.segments.k_blocks) add_totals();
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 4)
      own_totals(i) = {sums_.values[i], sums_.values[i + 1], sums_.values[i + 2], sums_.values[i + 3]};
  }

  __device__ __forceinline__ void prefetch_scales(const TileTask& task) const {
    if (p_.out.adds) prefetch_earlier(task);
    if (p_.partials == nullptr && threadIdx.x < kBlockLanes)
      ptx::prefetch_to_l2(p_.out.scales + task.column_block * kHadamardSize + threadIdx.x * kVecSize);
  }

  __device__ __forceinline__ void store_partials(const TileTask& task) {
    const int thread = static_cast<int>(ptx::computed_once(threadIdx.x));
    const int rows = min(Rows, static_cast<int>(p_.out.rows.rows) - task.first_row);
    const std::int64_t columns = p_.weights.columns();
    const int column = thread % kBlockLanes * kVecSize + thread / kBlockLanes % 2 * 4;
    float* target = p_.partials + (task.segment * p_.out.rows.rows + task.first_row) * columns +
                    task.column_block * kHadamardSize + partial_place(column);
    lay_out_by_rows(thread);
    ptx::sync_numbered<kMathThreads>(1);
#pragma unroll 4
    for (int row = warp_; row < rows; row += kMathWarps) {
      *reinterpret_cast<float4*>(target + row * columns) = four_totals(row, column);
    }
    ptx::sync_numbered<kMathThreads>(1);
  }

  // The totals change hands through shared memory, so that eight lanes hold each row's 128 columns.
  __device__ __forceinline__ void store_output(const TileTask& task) {
    constexpr int kVecs = 2;
    using Columns = OutputColumns<kVecs>;
    // Otherwise its addresses would be worked out before the tasks, and take registers from them.
    const int thread = static_cast<int>(ptx::computed_once(threadIdx.x));
    const int column = thread % Columns::kLanes * kVecSize;
    if (p_.segments.count > 1) add_totals();
    ptx::sync_numbered<kMathThreads>(1);
    lay_out_by_rows(thread);
    if (p_.out.adds) return add_to_output(task, thread);
    const Columns columns(p_.out, task.column_block * kHadamardSize + column);
    ptx::sync_numbered<kMathThreads>(1);
#pragma unroll 1
    for (int row = thread / Columns::kLanes; row < Rows; row += kMathThreads / Columns::kLanes) {
      Vec8 totals[kVecs];
#pragma unroll
      for (int i = 0; i < 2 * kVecs; ++i) {
        *reinterpret_cast<float4*>(totals[i / 2].values + i % 2 * 4) =
            four_totals(row, column + i / 2 * Columns::kSpacing + i % 2 * 4);
      }
      columns.finish(p_.out, task.first_row + row, totals);
    }
    ptx::sync_numbered<kMathThreads>(1);
  }

 private:
  // What the tile is added to comes to L2 while it is multiplied.
  __device__ __forceinline__ void prefetch_earlier(const TileTask& task) const {
    const int thread = static_cast<int>(ptx::computed_once(threadIdx.x));
    const int column = task.column_block * kHadamardSize;
    if (p_.partials == nullptr && p_.out.in_vecs && thread < Rows &&
        task.first_row + thread < p_.out.rows.rows) {
      ptx::prefetch_bytes(p_.out.rows.row<float>(task.first_row + thread) + column,
                          min(kHadamardSize, static_cast<int>(p_.out.rows.columns) - column) * sizeof(float));
    }
  }

  // Sixteen lanes take a row, which leaves registers to load the next one's earlier values.
  __device__ __forceinline__ void add_to_output(const TileTask& task, int thread) {
    constexpr int kStep = kMathThreads / kBlockLanes;
    const int column = thread % kBlockLanes * kVecSize;
    const OutputColumns<1> columns(p_.out, task.column_block * kHadamardSize + column);
    int row = thread / kBlockLanes;
    RawVec8 next = load_earlier(p_.out, task.first_row + row, columns.column);
    ptx::sync_numbered<kMathThreads>(1);
#pragma unroll 1
    for (; row < Rows; row += kStep) {
      const RawVec8 earlier = next;
      if (row + kStep < Rows) next = load_earlier(p_.out, task.first_row + row + kStep, columns.column);
      const float4 low = four_totals(row, column);
      const float4 high = four_totals(row, column + 4);
      Vec8 totals[1] = {{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}};
      columns.transform(p_.out, totals);
      store_sum(p_.out, task.first_row + row, columns.column, earlier, totals[0]);
    }
    ptx::sync_numbered<kMathThreads>(1);
  }

  // Spreads both the writes by fragment and the reads by vector over all banks.
  static __device__ __forceinline__ int swizzled(int row, int column) {
    return column ^ (row & 6) * 4 ^ (column & 32) / 8;
  }

  __device__ __forceinline__ void lay_out_by_rows(int thread) {
    float* own = totals_ + thread % 4 * 2 * kHadamardSize;
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      own[(i / 4 * 8 + i % 2) * kHadamardSize +
          swizzled(thread % 4 * 2 + i % 2, warp_ * kTileSize + thread % 32 / 4 + i / 2 % 2 * 8)] =
          sums_.values[i];
    }
  }

  [[nodiscard]] __device__ __forceinline__ float4 four_totals(int row, int column) const {
    return *reinterpret_cast<const float4*>(totals_ + row * kHadamardSize + swizzled(row, column));
  }

  [[nodiscard]] __device__ __forceinline__ float4& own_totals(int first) const {
    return reinterpret_cast<float4*>(totals_)[first / 4 * kMathThreads + threadIdx.x];
  }

  __device__ __forceinline__ void add_totals() {
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 4) {
      const float4 totals = own_totals(i);
      sums_.values[i] += totals.x;
      sums_.values[i + 1] += totals.y;
      sums_.values[i + 2] += totals.z;
      sums_.values[i + 3] += totals.w;
    }
  }

  const TileParams& p_;
  Totals& totals_;
  int warp_;
  Sums sums_;
};

}  // namespace samebits::exl3
