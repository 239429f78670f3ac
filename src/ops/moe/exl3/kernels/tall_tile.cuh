// The f32 sums of a tall task in shared memory. Its running totals wait there, and then its rows. Those leave
// by the copy engine while the next task begins, or FC1 activates them where they lie.
#pragma once

#include "ops/moe/exl3/kernels/row_phases.cuh"
#include "ops/moe/exl3/kernels/tasks.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::exl3_moe {

// Rows 2q and 2q + 1 of every eight lie in quarter q, whose padding keeps a fragment's lanes in different
// banks. A warp touches only its own 16 columns, so warps need not wait for each other.
template <int Rows>
struct TallTile {
  struct Quarter {
    float rows[Rows / 4][kTaskColumns];
    float padding[8];
  };

  Quarter quarters[4];

  [[nodiscard]] __device__ __forceinline__ float* row(unsigned index) {
    return quarters[index / 2 % 4].rows[index / 8 * 2 + index % 2];
  }

  // This thread's place for the values of a fragment from `first` on, in no useful order.
  [[nodiscard]] __device__ __forceinline__ float4& totals(int first) {
    const unsigned thread = threadIdx.x;
    float* own = &quarters[thread / 4 % 2 * 2 + thread / 8 % 2]
                      .rows[thread / 16 % 2][thread / 32 * exl3::kTileSize + thread % 4 * 4];
    return *reinterpret_cast<float4*>(own + first / 2 * kTaskColumns);
  }

  template <int Height>
  __device__ __forceinline__ void put(const ptx::Fragment<Height>& sums) {
    const unsigned thread = ptx::computed_once(threadIdx.x);
    float* own = &quarters[thread % 4].rows[0][thread / 32 * exl3::kTileSize + thread % 32 / 4];
    __syncwarp();  // Other lanes' totals lay here, and the next task's will.
#pragma unroll
    for (int i = 0; i < Height / 2; ++i)
      own[(i / 4 * 2 + i % 2) * kTaskColumns + i / 2 % 2 * 8] = sums.values[i];
    __syncwarp();
  }

  // For one thread. The tile may be written again once it returns.
  __device__ __forceinline__ void store(const Task& task, int stride) {
    float* target = task.sums;
    const auto bytes = static_cast<std::uint32_t>(task.columns * sizeof(float));
    const int rows = task.rows;
    int index = 0;
    // A branch for each row would take as long as its copy.
#pragma unroll 1
    for (; index + 8 <= rows; index += 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i, target += stride)
        ptx::store_bytes(target, row(i) + index / 4 * kTaskColumns, bytes);
    }
#pragma unroll 1
    for (; index < rows; ++index, target += stride) ptx::store_bytes(target, row(index), bytes);
    ptx::commit_stores();
    // The gate's rows are read back before the kernel ends.
    task.ending == Ending::keep ? ptx::wait_for_stores() : ptx::wait_for_store_reads();
  }

  // From up's rows here, and the gate's in FC1's sums, to FC2's input. A warp takes a row at a time. sync()
  // joins the warps once they have put their sums.
  template <class Sync>
  __device__ __forceinline__ void activate(const Layer& layer, const Task& task, const Sync& sync) {
    constexpr int kWarps = kTaskColumns / exl3::kTileSize;
    const unsigned thread = ptx::computed_once(threadIdx.x);
    const bool exists = thread % 32 * kVecSize < task.columns;
    const unsigned own = (exists ? thread % 32 : thread % 16) * kVecSize;
    const unsigned column = task.first_column + own;
    const RoutePlace expert{task.expert};
    const Transform<kGate, false> gate_side(layer.experts, expert);
    const Transform<kUp, false> up_side(layer.experts, expert);
    const Transform<kDown, true> before_down(layer.experts, expert);
    const RawVec8 scales[] = {gate_side.load_scales(column), up_side.load_scales(column),
                              before_down.load_scales(column)};
    const int rows = uniform(task.rows);
    int index = uniform(static_cast<int>(thread / 32));
    const std::int64_t stride = layer.fc1.columns;
    const float* gates = task.sums + min(index, rows - 1) * stride + own;
    const float4 low = __ldcg(reinterpret_cast<const float4*>(gates));
    const float4 high = __ldcg(reinterpret_cast<const float4*>(gates) + 1);
    Vec8 gate{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    const OutputScaling after_gate = gate_side.scaling(scales[kGate], gate_side.load_bias(column));
    const OutputScaling after_up = up_side.scaling(scales[kUp], up_side.load_bias(column));
    std::byte* target = input_place(layer.fc2, {task.expert, task.first_row + index, index}, column);
    float* ups = row(index) + thread % 32 * kVecSize;
    sync();
#pragma unroll 1
    while (index < rows) {
      const Vec8 up = after_up.of(hadamard(load_floats(ups)));
      // The next gate takes the place of this up. A load to a register would be waited for with the next
      // shuffle.
      index += kWarps;
      gates += kWarps * stride;
#pragma unroll
      for (int i = 0; i < kVecSize; i += 4) ptx::copy_16_async(ups + i, gates + i, index < rows ? 16 : 0);
      const Vec8 activated = activate_in_warp(layer.call.activation, after_gate.of(hadamard(gate)), up);
      const uint4 transformed = before_down.of_input(activated, scales[kDown]);
      if (exists) *reinterpret_cast<uint4*>(target) = transformed;
      ptx::wait_for_all_copies();
      gate = load_floats(ups);
      ups += kWarps / 4 * kTaskColumns;
      target += kWarps * kKBlockRowBytes;
    }
  }
};

}  // namespace samebits::exl3_moe
