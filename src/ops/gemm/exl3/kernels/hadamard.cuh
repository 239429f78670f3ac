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

// -1 in the lanes whose index has this bit.
__device__ __forceinline__ float lane_sign(int bit) { return (threadIdx.x & bit) != 0 ? -1.0F : 1.0F; }

__device__ __forceinline__ void butterfly_across_lanes(Vec8& vec, int lane_stride) {
  const float sign = lane_sign(lane_stride);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i)
    vec[i] = fmaf(sign, vec[i], __shfl_xor_sync(kAllLanes, vec[i], lane_stride));
}

// With a sign of -1, the sum and the difference change places.
__device__ __forceinline__ void butterfly_in_order(Vec8& vec, int stride, float sign) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if ((i & stride) != 0) continue;
    const float kept = fmaf(sign, vec[i + stride], vec[i]);
    vec[i + stride] = fmaf(-sign, vec[i + stride], vec[i]);
    vec[i] = kept;
  }
}

// A stage across lanes in half the shuffles: two lanes swap half of their values, so that the index bit
// `lane_stride` of the lanes and the bit `stride` of the vector change places. The upper lane must hold its
// halves the other way round, and the butterfly that follows gives it the negative of each difference.
__device__ __forceinline__ void exchange(Vec8& vec, int lane_stride, int stride) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if ((i & stride) != 0) vec[i] = __shfl_xor_sync(kAllLanes, vec[i], lane_stride);
  }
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

// The stages within a k-block, for its eight lanes. Exchanges on the way leave each lane with 16 contiguous
// bytes of the layout, which go to input_place().
template <InputLayout Layout>
__device__ __forceinline__ Vec8 start_input(Vec8 vec, const Vec8& scales) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) vec[i] *= scales[i];
  constexpr bool kIsSorted = Layout == InputLayout::sorted_rows;
  butterfly_in_lane(vec, 1);
  kIsSorted ? butterfly_in_order(vec, 2, lane_sign(1)) : butterfly_in_lane(vec, 2);
  butterfly_in_order(vec, 4, lane_sign(kIsSorted ? 4 : 1));
  if constexpr (kIsSorted) {
    exchange(vec, 1, 2);
    butterfly_in_order(vec, 2, lane_sign(2));
    exchange(vec, 2, 2);
    butterfly_in_lane(vec, 2);
    exchange(vec, 4, 4);
    butterfly_in_lane(vec, 4);
  } else {
    exchange(vec, 1, 4);
    butterfly_in_lane(vec, 4);
    butterfly_across_lanes(vec, 2);
    butterfly_across_lanes(vec, 4);
  }
  return vec;
}

// The exchanges' signs are undone with the scale. That leaves only a zero's sign wrong, which no product can
// see.
template <InputLayout Layout>
__device__ __forceinline__ uint4 finish_input(Vec8 vec, float hadamard_scale) {
  constexpr bool kIsSorted = Layout == InputLayout::sorted_rows;
  const float sign_of_4 = lane_sign(kIsSorted ? 4 : 1);
  if (kIsSorted && threadIdx.x % 4 == 3) hadamard_scale = -hadamard_scale;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i)
    vec[i] *= hadamard_scale * (kIsSorted && (i & 2) != 0 ? lane_sign(2) : 1.0F) *
              ((i & 4) != 0 ? sign_of_4 : 1.0F);
  const uint4 pairs = narrow_vec<F16>(vec);
  return Layout == InputLayout::sorted_rows ? pairs : uint4{pairs.x, pairs.z, pairs.y, pairs.w};
}

template <InputLayout Layout>
__device__ __forceinline__ uint4 transform_input(const Vec8& values, const Vec8& scales,
                                                 float hadamard_scale) {
  Vec8 vec = start_input<Layout>(values, scales);
  butterfly_across_lanes(vec, 8);
  return finish_input<Layout>(vec, hadamard_scale);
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

// The two halves of adding a vector to the output.
__device__ __forceinline__ RawVec8 load_earlier(const Side& out, std::int64_t row, int column) {
  const int width = row < out.rows.rows ? static_cast<int>(out.rows.columns) : 0;
  return out.in_vecs ? load_raw<true>(out.rows.row(row), DType::f32, column, width)
                     : load_raw<false>(out.rows.row(row), DType::f32, column, width);
}

__device__ __forceinline__ void store_sum(const Side& out, std::int64_t row, int column,
                                          const RawVec8& earlier, Vec8 values) {
  const int width = row < out.rows.rows ? static_cast<int>(out.rows.columns) : 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] += float_from_bits(earlier.words[i]);
  out.in_vecs ? store_vec<true>(out.rows.row(row), DType::f32, column, width, values)
              : store_vec<false>(out.rows.row(row), DType::f32, column, width, values);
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
