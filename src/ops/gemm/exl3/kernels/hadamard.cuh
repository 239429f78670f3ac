// The 128-point transforms on either side of the product. Sixteen neighbouring lanes hold a block, a vector
// each, and all lanes of a warp call these together.
#pragma once

#include "ops/gemm/exl3/kernels/launches.hpp"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::exl3 {

inline constexpr int kBlockLanes = kHadamardSize / kVecSize;

__device__ __forceinline__ void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

__device__ __forceinline__ void butterfly_in_lane(Vec8& vec, int stride) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if ((i & stride) == 0) butterfly(vec[i], vec[i + stride]);
  }
}

__device__ __forceinline__ void butterfly_across_lanes(Vec8& vec, int lane_stride) {
  const float sign = (threadIdx.x & lane_stride) != 0 ? -1.0F : 1.0F;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i)
    vec[i] = fmaf(sign, vec[i], __shfl_xor_sync(kAllLanes, vec[i], lane_stride));
}

// The same stage in half the shuffles: two lanes swap half of their values, so that the index bit
// `lane_stride` of the lanes and the bit `stride` of the vector change places.
__device__ __forceinline__ void butterfly_by_exchange(Vec8& vec, int lane_stride, int stride) {
  const bool upper = (threadIdx.x & lane_stride) != 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if ((i & stride) != 0) continue;
    const float received = __shfl_xor_sync(kAllLanes, upper ? vec[i] : vec[i + stride], lane_stride);
    vec[i] = upper ? received : vec[i];
    vec[i + stride] = upper ? vec[i + stride] : received;
  }
  butterfly_in_lane(vec, stride);
}

__device__ __forceinline__ void start_hadamard(Vec8& vec) {
#pragma unroll
  for (int stride = 1; stride < kVecSize; stride *= 2) butterfly_in_lane(vec, stride);
}

__device__ __forceinline__ Vec8 load_scales(const Side& side, int column) {
  return widen(load_raw<true>(side.scales, DType::f16, column, column + 1), DType::f16);
}

__device__ __forceinline__ RawVec8 load_input(const Side& in, std::int64_t row, int column) {
  const int width = row < in.rows.rows ? static_cast<int>(in.rows.columns) : 0;
  return in.in_vecs ? load_raw<true>(in.rows.row(row), in.rows.dtype, column, width)
                    : load_raw<false>(in.rows.row(row), in.rows.dtype, column, width);
}

// Exchanges on the way leave each lane with 16 contiguous bytes of the layout, which go to input_place().
template <InputLayout Layout>
__device__ __forceinline__ uint4 transform_input(Vec8 vec, const Vec8& scales, float hadamard_scale) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) vec[i] *= scales[i];
  start_hadamard(vec);
  if constexpr (Layout == InputLayout::sorted_rows) {
    butterfly_by_exchange(vec, 1, 2);
    butterfly_by_exchange(vec, 2, 2);
    butterfly_by_exchange(vec, 4, 4);
  } else {
    butterfly_by_exchange(vec, 1, 4);
    butterfly_across_lanes(vec, 2);
    butterfly_across_lanes(vec, 4);
  }
  butterfly_across_lanes(vec, 8);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) vec[i] *= hadamard_scale;
  const uint4 pairs = narrow_vec<F16>(vec);
  return Layout == InputLayout::sorted_rows ? pairs : uint4{pairs.x, pairs.z, pairs.y, pairs.w};
}

template <InputLayout Layout>
__device__ __forceinline__ uint4 transform_input(const Side& in, const RawVec8& raw, const Vec8& scales) {
  return transform_input<Layout>(widen(raw, in.rows.dtype), scales, in.hadamard_scale);
}

// For the lane that loaded `column`.
template <InputLayout Layout>
__device__ __forceinline__ std::int64_t input_place(std::int64_t row, int column, int depth) {
  const int k_block = column / kKBlockSize;
  const int lane = column / kVecSize % 8;
  if constexpr (Layout == InputLayout::sorted_rows) {
    // Bits 0, 1 and 2 of the lane have come to stand for bits 1, 3 and 2 of the index.
    return row * depth + k_block * kKBlockSize +
           place_in_k_block((lane & 1) * 2 + (lane & 2) * 4 + (lane & 4));
  } else {
    return row / 8 * 8 * depth + k_block * 8 * kKBlockSize +
           (lane % 2 * 32 + row % 8 * 4 + lane / 2) * kVecSize;
  }
}

// Where a column lies in a row of partial sums. The low halves of a block's vectors come first, so that each
// load of the output transform reads whole sectors.
__device__ __forceinline__ int partial_place(unsigned column) {
  return static_cast<int>(column / kHadamardSize * kHadamardSize + column / 4 % 2 * (kHadamardSize / 2) +
                          column % kHadamardSize / kVecSize * 4 + column % 4);
}

// What turns a row's totals into output. A lane holds `Vecs` vectors of the block, evenly spaced: more of
// them take more registers, and fewer shuffles.
template <int Vecs>
struct OutputColumns {
  static constexpr int kLanes = kBlockLanes / Vecs;
  static constexpr int kSpacing = kLanes * kVecSize;

  int column;
  Vec8 scales[Vecs];
  Vec8 bias[Vecs];

  __device__ __forceinline__ OutputColumns(const Side& out, int first) : column(first) {
#pragma unroll
    for (int j = 0; j < Vecs; ++j) {
      const int at = column + j * kSpacing;
      scales[j] = load_scales(out, at);
      bias[j] = filled_vec(-0.0F);  // Adding -0 changes nothing, not even a zero's sign.
      if (out.bias != nullptr)
        bias[j] = widen(load_raw<false>(out.bias, out.bias_dtype, at, at + kVecSize), out.bias_dtype);
    }
  }

  __device__ __forceinline__ void transform(const Side& out, Vec8 (&totals)[Vecs]) const {
#pragma unroll
    for (int j = 0; j < Vecs; ++j) {
      start_hadamard(totals[j]);
#pragma unroll
      for (int lane_stride = 1; lane_stride < kLanes; lane_stride *= 2)
        butterfly_across_lanes(totals[j], lane_stride);
    }
#pragma unroll
    for (int stride = 1; stride < Vecs; stride *= 2) {
#pragma unroll
      for (int i = 0; i < Vecs * kVecSize; ++i) {
        if ((i / kVecSize & stride) == 0)
          butterfly(totals[i / kVecSize][i % kVecSize], totals[i / kVecSize + stride][i % kVecSize]);
      }
    }
#pragma unroll
    for (int i = 0; i < Vecs * kVecSize; ++i) {
      float& value = totals[i / kVecSize][i % kVecSize];
      value = fmaf(value * out.hadamard_scale, scales[i / kVecSize][i % kVecSize],
                   bias[i / kVecSize][i % kVecSize]);
    }
  }

  __device__ __forceinline__ void finish(const Side& out, std::int64_t row, Vec8 (&totals)[Vecs]) const {
    transform(out, totals);
    const int width = row < out.rows.rows ? static_cast<int>(out.rows.columns) : 0;
    const auto store = [&](auto vector, DType dtype) {
#pragma unroll
      for (int j = 0; j < Vecs; ++j)
        store_vec<vector>(out.rows.row(row), dtype, column + j * kSpacing, width, totals[j]);
    };
    if (!out.in_vecs) return store(std::false_type{}, out.rows.dtype);
    if (out.rows.dtype == DType::f16) return store(std::true_type{}, DType::f16);
    if (out.rows.dtype == DType::bf16) return store(std::true_type{}, DType::bf16);
    store(std::true_type{}, DType::f32);
  }
};

}  // namespace samebits::exl3
