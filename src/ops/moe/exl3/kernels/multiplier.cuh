// A math warp's part in a product: for each task, it picks a tile and a decoder, adds the segments and
// stores.
#pragma once

#include "ops/moe/exl3/kernels/k_block_products.cuh"

namespace samebits::exl3_moe {

template <int Rows, exl3::Decoder Kind>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(ProductMemory<Rows> memory, const Ring& ring,
                                        const exl3::Codebook& codebook)
      : memory_(memory), reader_(memory, ring, codebook) {}

  __device__ __forceinline__ void multiply() {
    memory_.control().queue.read(
        batch_, [](const Task& task) { return uniform(task.k_blocks); },
        [&](const Task& task, int k_blocks) __attribute__((always_inline)) {
          const int half_bits = uniform(task.half_bits);
          const int rows = half_bits == 6 || half_bits == 8 ? uniform(task.rows) : Rows;
          in_tile_for<kHeightStep>(rows, {task, k_blocks, half_bits, own_run(half_bits)});
        });
  }

 private:
  // At widths 3 and 4, a block takes the lowest tile that holds it. The others have only the tallest.
  static constexpr int kHeightStep = Rows <= kShortRows ? 8 : 16;

  struct Job {
    const Task& task;
    int k_blocks;
    int half_bits;
    unsigned run;
  };

  // Tells the compiler that all lanes hold the same value.
  static __device__ __forceinline__ int uniform(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

  template <int Height>
  __device__ __forceinline__ void in_tile_for(int rows, const Job& job) {
    if constexpr (Height < Rows) {
      if (rows > Height) return in_tile_for<Height + kHeightStep>(rows, job);
    }
    const int segment_k_blocks = uniform(job.task.segment_k_blocks);
    // Unless they are set, every height's registers count as in use from one task to the next.
    ptx::Fragment<Height> sums{};
    ptx::Fragment<Height> totals{};
    sums.pin();
#pragma unroll 1
    for (int first = 0;;) {
      const int count = min(segment_k_blocks, job.k_blocks - first);
      if constexpr (Height < Rows) {
        sum_segment<6, 8>(job, count, sums);
      } else if constexpr (Kind == exl3::Decoder::mul1) {
        sum_segment<6, 8, 4, 10, 12, 5, 7, 3, 2, 14, 16>(job, count, sums);
      } else {
        sum_segment<6, 8, 4, 10, 12, 2, 14, 16>(job, count, sums);
      }
      if (first > 0) add_totals(totals, sums);
      first += count;
      if (first == job.k_blocks) break;
      keep_totals(sums, totals);
    }
    store(job.task, sums);
  }

  template <int HalfBits, int... Others, int Height>
  __device__ __forceinline__ void sum_segment(const Job& job, int k_blocks, ptx::Fragment<Height>& sums) {
    if constexpr (sizeof...(Others) > 0) {
      if (job.half_bits != HalfBits) return sum_segment<Others...>(job, k_blocks, sums);
    }
    reader_.template sum<HalfBits, Kind>(job.run, k_blocks, sums);
  }

  static constexpr int kMaxHeightInRegisters = 48;
  static_assert(Rows <= kMaxHeightInRegisters || ProductMemory<Rows>::kHasTotals);

  [[nodiscard]] __device__ __forceinline__ float4& shared_totals(int first) const {
    return memory_.totals()[first / 4 * kMathThreads + threadIdx.x];
  }

  template <int Height>
  __device__ __forceinline__ void keep_totals(const ptx::Fragment<Height>& sums,
                                              ptx::Fragment<Height>& totals) const {
    if constexpr (Height > kMaxHeightInRegisters) {
#pragma unroll
      for (int i = 0; i < Height / 2; i += 4)
        shared_totals(i) = {sums.values[i], sums.values[i + 1], sums.values[i + 2], sums.values[i + 3]};
    } else {
      totals = sums;
    }
  }

  template <int Height>
  __device__ __forceinline__ void add_totals(const ptx::Fragment<Height>& totals,
                                             ptx::Fragment<Height>& sums) const {
#pragma unroll
    for (int i = 0; i < Height / 2; i += 4) {
      float4 four;
      if constexpr (Height > kMaxHeightInRegisters) {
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

  template <int Height>
  static __device__ __forceinline__ void store(const Task& task, const ptx::Fragment<Height>& sums) {
    const unsigned thread = ptx::computed_once(threadIdx.x);
    const auto column = static_cast<int>(thread / 32 * exl3::kTileSize + thread % 32 / 4);
    const auto first_row = static_cast<int>(thread % 4 * 2);
    const int rows = column < task.columns ? task.rows - first_row : 0;
    const int stride = task.sums_stride;
    float* target = task.sums + (first_row * stride + column);
#pragma unroll
    for (int i = 0; i < Height / 2; ++i) {
      const int row = i / 4 * 8 + i % 2;
      if (row < rows) __stcg(target + row * stride + i / 2 % 2 * 8, sums.values[i]);
    }
  }

  ProductMemory<Rows> memory_;
  RingReader<Rows> reader_;
  ptx::Stage batch_;
};

}  // namespace samebits::exl3_moe
