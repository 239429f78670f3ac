// The end of a tile: each warp adds the bias to its 16 rows, narrows them and stores them.
#pragma once

#include "numerics/formats.hpp"
#include "ops/gemm/kernels/tile_params.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::gemm {

// A warp's rows of the output, of which the first `rows` exist.
struct Strip {
  int row;
  int column;
  int rows;

  [[nodiscard]] __device__ __forceinline__ Strip below(int distance) const {
    return {row + distance, column, rows - distance};
  }
};

template <int Columns>
__device__ __forceinline__ void add_bias(const Output& out, const Strip& strip, ptx::Fragment<Columns>& sum) {
  const int first = strip.column + static_cast<int>(threadIdx.x % 4) * 2;
  const int last = static_cast<int>(out.matrix.columns) - 1;
  const auto add = [&]<class T>(const T* bias) {
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) {
      const float value = widen(bias[min(first + i / 2 * 8 + i % 2, last)]);
      sum.values[i / 2 * 4 + i % 2] += value;
      sum.values[i / 2 * 4 + i % 2 + 2] += value;
    }
  };
  if (out.bias_dtype == DType::f32) return add(static_cast<const float*>(out.bias));
  if (out.bias_dtype == DType::bf16) return add(static_cast<const Bf16*>(out.bias));
  add(static_cast<const F16*>(out.bias));
}

template <int Columns>
__device__ __forceinline__ void add_earlier(const Matrix& out, const Strip& strip,
                                            ptx::Fragment<Columns>& sum) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int first = strip.column + lane % 4 * 2;
  const int columns = static_cast<int>(out.columns) - first;
  const bool in_pairs = out.columns % 2 == 0 && out.rows_aligned(sizeof(float2));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* row = out.row<const float>(strip.row + lane / 4 + half * 8) + first;
    const int width = lane / 4 + half * 8 < strip.rows ? columns : 0;
    if (in_pairs) {
#pragma unroll
      for (int group = 0; group < Columns / 8; ++group) {
        const float2 pair =
            group * 8 < width ? __ldcg(reinterpret_cast<const float2*>(row + group * 8)) : float2{};
        sum.values[group * 4 + half * 2] += pair.x;
        sum.values[group * 4 + half * 2 + 1] += pair.y;
      }
    } else {
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) {
        if (i / 2 * 8 + i % 2 < width) sum.values[i / 2 * 4 + half * 2 + i % 2] += row[i / 2 * 8 + i % 2];
      }
    }
  }
}

template <class T, int Columns>
__device__ __forceinline__ void store_from_registers(const Matrix& out, const Strip& strip,
                                                     const ptx::Fragment<Columns>& sum) {
  struct alignas(2 * sizeof(T)) Pair {
    T low, high;
  };
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int first = strip.column + lane % 4 * 2;
  const int columns = static_cast<int>(out.columns) - first;
  const bool in_pairs = out.columns % 2 == 0 && out.rows_aligned(sizeof(Pair));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (lane / 4 + half * 8 >= strip.rows) continue;
    T* row = out.row<T>(strip.row + lane / 4 + half * 8) + first;
    const auto value = [&](int group, int i) { return narrow<T>(sum.values[group * 4 + half * 2 + i]); };
    if (in_pairs) {
#pragma unroll
      for (int group = 0; group < Columns / 8; ++group) {
        if (group * 8 < columns)
          *reinterpret_cast<Pair*>(row + group * 8) = {value(group, 0), value(group, 1)};
      }
    } else {
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) {
        if (i / 2 * 8 + i % 2 < columns) row[i / 2 * 8 + i % 2] = value(i / 2, i % 2);
      }
    }
  }
}

// Through the warp's staging memory, so that the copy engine writes this tile while the next is multiplied.
template <class Half, class Tile>
__device__ __forceinline__ void store_staged(const Pipeline& p, const Strip& first,
                                             const ptx::Fragment<Tile::kColumns>* sums, std::byte* staging) {
  constexpr int kRowBytes = Tile::kStoreColumns * 2;
  constexpr int kBoxBytes = 16 * kRowBytes;
  constexpr int kBoxesAcross = Tile::kColumns / Tile::kStoreColumns;
  constexpr int kBoxes = Tile::kRepeats * kBoxesAcross;
  constexpr int kBatch = Tile::kStagedColumns / Tile::kStoreColumns;
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int start = 0; start < kBoxes; start += kBatch) {
    ptx::wait_for_store_reads();
    __syncwarp();
#pragma unroll
    for (int box = start; box < start + kBatch && box < kBoxes; ++box) {
#pragma unroll
      for (int piece = 0; piece < Tile::kStoreColumns / 16; ++piece) {
        const float* values =
            sums[box / kBoxesAcross].values + (box % kBoxesAcross * Tile::kStoreColumns + piece * 16) / 2;
        const unsigned plain = lane % 16 * kRowBytes + piece * 32 + lane / 16 * 16;
        const unsigned swizzled = plain ^ (plain >> 3 & (kRowBytes - 16));
        ptx::store_matrices(
            staging + (box - start) * kBoxBytes + swizzled,
            {narrow_pair<Half>(values[0], values[1]), narrow_pair<Half>(values[2], values[3]),
             narrow_pair<Half>(values[4], values[5]), narrow_pair<Half>(values[6], values[7])});
      }
    }
    ptx::publish_to_async_readers();
    if (ptx::elect_one()) {
#pragma unroll
      for (int box = start; box < start + kBatch && box < kBoxes; ++box) {
        const Strip strip = first.below(box / kBoxesAcross * Tile::kBandStride);
        const int column = strip.column + box % kBoxesAcross * Tile::kStoreColumns;
        if (strip.rows > 0)
          ptx::store_box(p.out_map, {column * 2, strip.row, 0}, staging + (box - start) * kBoxBytes);
      }
      ptx::commit_stores();
    }
  }
}

// A staged strip writes all of its 16 rows that lie inside the output.
template <class Tile>
__device__ __forceinline__ void store_strips(const Pipeline& p, const Output& output, bool staged,
                                             const Strip& first, ptx::Fragment<Tile::kColumns>* sums,
                                             std::byte* staging) {
  if (first.rows <= 0) return;
  const Matrix& out = output.matrix;
  const auto each_strip = [&](const auto& body) {
#pragma unroll
    for (int repeat = 0; repeat < Tile::kRepeats; ++repeat)
      body(first.below(repeat * Tile::kBandStride), sums[repeat]);
  };
  if (output.bias != nullptr)
    each_strip([&](const Strip& strip, auto& sum) { add_bias(output, strip, sum); });
  if (output.adds) each_strip([&](const Strip& strip, auto& sum) { add_earlier(out, strip, sum); });
  if constexpr (Tile::kStoreColumns > 0) {
    if (staged && out.dtype == DType::bf16) return store_staged<Bf16, Tile>(p, first, sums, staging);
    if (staged) return store_staged<F16, Tile>(p, first, sums, staging);
  }
  each_strip([&](const Strip& strip, const auto& sum) {
    if (out.dtype == DType::bf16) return store_from_registers<Bf16>(out, strip, sum);
    if (out.dtype == DType::f16) return store_from_registers<F16>(out, strip, sum);
    store_from_registers<float>(out, strip, sum);
  });
}

}  // namespace samebits::gemm
