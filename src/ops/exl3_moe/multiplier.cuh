// A math warp's part in a product. It decodes 16 weight columns into wgmma's register operand, and each
// decoded fragment serves all Rows rows. A row's sums never meet another row's, so the height changes no bit.
#pragma once

#include "ops/exl3_moe/product_memory.cuh"
#include "ptx/wgmma_from_registers.cuh"

namespace samebits::exl3_moe {

template <int Rows, bool Mul1>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(ProductMemory<Rows> memory, const Ring& ring,
                                        const exl3::Codebook& codebook)
      : memory_(memory), ring_(ring), codebook_(codebook) {}

  __device__ __forceinline__ void multiply(const Product& product) {
    memory_.control().queue.read(
        batch_, [](const Task& task) { return uniform(task.slabs); },
        [&](const Task& task, int slabs) {
          Sums sums;
          sum_segments(task, slabs, sums);
          store(task, product.columns, sums);
        });
  }

 private:
  using Sums = ptx::Fragment<Rows>;
  // Registers limit the steps in one wgmma group, and whether a group may run while the next is decoded.
  // Where it may not, the scheduler's other three warps fill the gap.
  static constexpr int kAtOnce = Rows < 64 ? 2 : 1;
  static constexpr bool kOverlaps = Rows < 128;

  // Tells the compiler that all lanes hold the same value.
  static __device__ __forceinline__ int uniform(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

  __device__ __forceinline__ void sum_segments(const Task& task, int slabs, Sums& sums) {
    const int half_bits = uniform(task.half_bits);
    const int segment_slabs = uniform(task.segment_slabs);
    Sums totals;
#pragma unroll 1
    for (int first = 0;;) {
      const int count = min(segment_slabs, slabs - first);
      if (half_bits == 6) {
        sum_segment(FixedWidth<6, Mul1>{}, count, sums);
      } else if (half_bits == 8) {
        sum_segment(FixedWidth<8, Mul1>{}, count, sums);
      } else {
        sum_segment(AnyWidth<Mul1>(half_bits), count, sums);
      }
      if (first > 0) add_totals(totals, sums);
      first += count;
      if (first == slabs) return;
      keep_totals(sums, totals);
    }
  }

  template <class Reader>
  __device__ __forceinline__ void sum_segment(const Reader& reader, int slabs, Sums& sums) {
    ptx::StageBarriers* barriers = memory_.control().stages;
    const auto release = [&](int stage) {
      if (threadIdx.x % 32 == 0) barriers[stage].empty.arrive();
    };
    int held = 0;
    int slab = 0;
    // A loop that could be skipped would need sums to start from, and the compiler would set them amid
    // wgmmas.
#pragma unroll 1
    do {
      barriers[stage_.index].full.wait(stage_.lap);
      const auto stream = reader.open(memory_.start, ring_.weights(stage_.index));
      const auto inputs = ptx::SwizzledRows::at(memory_.input(0)).skip_rows(stage_.index * Rows);
#pragma unroll
      for (int step = 0; step < 4; step += kAtOnce) {
        ptx::Matrices weights[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) weights[i] = reader.fragment(stream, step + i, codebook_);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          ptx::wgmma_step(sums, weights[i], inputs + (step + i) * ptx::kWgmmaStepBytes,
                          slab > 0 || step + i > 0);
        ptx::wgmma_commit();
        ptx::wgmma_wait<kOverlaps ? 1 : 0>();
        if (kOverlaps && step == 0 && slab > 0) release(held);
      }
      held = stage_.index;
      if (!kOverlaps) release(held);
      stage_.advance(ring_.stages);
    } while (++slab < slabs);
    ptx::wgmma_wait<0>();
    sums.pin();
    if (kOverlaps) release(held);
  }

  [[nodiscard]] __device__ __forceinline__ float4& shared_totals(int first) const {
    return memory_.totals()[first / 4 * kMathThreads + threadIdx.x];
  }

  __device__ __forceinline__ void keep_totals(const Sums& sums, Sums& totals) const {
    if constexpr (ProductMemory<Rows>::kHasTotals) {
#pragma unroll
      for (int i = 0; i < Sums::kSize; i += 4)
        shared_totals(i) = {sums.values[i], sums.values[i + 1], sums.values[i + 2], sums.values[i + 3]};
    } else {
      totals = sums;
    }
  }

  __device__ __forceinline__ void add_totals(const Sums& totals, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 4) {
      float4 four;
      if constexpr (ProductMemory<Rows>::kHasTotals) {
        four = shared_totals(i);
      } else {
        four = {totals.values[i], totals.values[i + 1], totals.values[i + 2], totals.values[i + 3]};
      }
      sums.values[i] += four.x;
      sums.values[i + 1] += four.y;
      sums.values[i + 2] += four.z;
      sums.values[i + 3] += four.w;
    }
  }

  static __device__ __forceinline__ void store(const Task& task, int stride, const Sums& sums) {
    const unsigned thread = ptx::computed_once(threadIdx.x);
    const auto column = static_cast<int>(thread / 32 * exl3::kTileSize + thread % 32 / 4);
    const auto first_row = static_cast<int>(thread % 4 * 2);
    const int rows = column < task.columns ? task.rows - first_row : 0;
    float* target = task.sums + (first_row * stride + column);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      const int row = i / 4 * 8 + i % 2;
      if (row < rows) __stcg(target + row * stride + i / 2 % 2 * 8, sums.values[i]);
    }
  }

  ProductMemory<Rows> memory_;
  const Ring& ring_;
  const exl3::Codebook& codebook_;
  ptx::Stage batch_;
  ptx::Stage stage_;
};

}  // namespace samebits::exl3_moe
