// The 128-point transforms on either side of the product. Sixteen neighbouring lanes hold a block, an octet
// each, and all lanes of a warp call these together.
#pragma once

#include "ops/gemm/exl3/kernels/launches.hpp"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::exl3 {

inline constexpr int kBlockLanes = kHadamardSize / kOctet;

__device__ __forceinline__ void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

__device__ __forceinline__ void butterfly_in_lane(Octet& octet, int stride) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if ((i & stride) == 0) butterfly(octet[i], octet[i + stride]);
  }
}

__device__ __forceinline__ void butterfly_across_lanes(Octet& octet, int lane_stride) {
  const float sign = (threadIdx.x & lane_stride) != 0 ? -1.0F : 1.0F;
#pragma unroll
  for (int i = 0; i < kOctet; ++i)
    octet[i] = fmaf(sign, octet[i], __shfl_xor_sync(kAllLanes, octet[i], lane_stride));
}

// The same stage in half the shuffles: two lanes swap half of their values, so that the index bit
// `lane_stride` of the lanes and the bit `stride` of the octet change places.
__device__ __forceinline__ void butterfly_by_exchange(Octet& octet, int lane_stride, int stride) {
  const bool upper = (threadIdx.x & lane_stride) != 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if ((i & stride) != 0) continue;
    const float received = __shfl_xor_sync(kAllLanes, upper ? octet[i] : octet[i + stride], lane_stride);
    octet[i] = upper ? received : octet[i];
    octet[i + stride] = upper ? octet[i + stride] : received;
  }
  butterfly_in_lane(octet, stride);
}

__device__ __forceinline__ void start_hadamard(Octet& octet) {
#pragma unroll
  for (int stride = 1; stride < kOctet; stride *= 2) butterfly_in_lane(octet, stride);
}

__device__ __forceinline__ Octet load_scales(const Side& side, int column) {
  return widen(load_raw<true>(side.scales, DType::f16, column, column + 1), DType::f16);
}

__device__ __forceinline__ RawOctet load_input(const Side& in, std::int64_t row, int column) {
  const int width = row < in.rows.rows ? static_cast<int>(in.rows.columns) : 0;
  return in.in_octets ? load_raw<true>(in.rows.row(row), in.rows.dtype, column, width)
                      : load_raw<false>(in.rows.row(row), in.rows.dtype, column, width);
}

// Exchanges on the way leave each lane with 16 contiguous bytes of the layout, which go to input_place().
template <InputLayout Layout>
__device__ __forceinline__ uint4 transform_input(Octet octet, const Octet& scales, float hadamard_scale) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) octet[i] *= scales[i];
  start_hadamard(octet);
  if constexpr (Layout == InputLayout::sorted_rows) {
    butterfly_by_exchange(octet, 1, 2);
    butterfly_by_exchange(octet, 2, 2);
    butterfly_by_exchange(octet, 4, 4);
  } else {
    butterfly_by_exchange(octet, 1, 4);
    butterfly_across_lanes(octet, 2);
    butterfly_across_lanes(octet, 4);
  }
  butterfly_across_lanes(octet, 8);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) octet[i] *= hadamard_scale;
  const uint4 pairs = narrow_octet<F16>(octet);
  return Layout == InputLayout::sorted_rows ? pairs : uint4{pairs.x, pairs.z, pairs.y, pairs.w};
}

template <InputLayout Layout>
__device__ __forceinline__ uint4 transform_input(const Side& in, const RawOctet& raw, const Octet& scales) {
  return transform_input<Layout>(widen(raw, in.rows.dtype), scales, in.hadamard_scale);
}

// For the lane that loaded `column`.
template <InputLayout Layout>
__device__ __forceinline__ std::int64_t input_place(std::int64_t row, int column, int depth) {
  const int slab = column / kSlabSize;
  const int lane = column / kOctet % 8;
  if constexpr (Layout == InputLayout::sorted_rows) {
    // Bits 0, 1 and 2 of the lane have come to stand for bits 1, 3 and 2 of the index.
    return row * depth + slab * kSlabSize + place_in_slab((lane & 1) * 2 + (lane & 2) * 4 + (lane & 4));
  } else {
    return row / 8 * 8 * depth + slab * 8 * kSlabSize + (lane % 2 * 32 + row % 8 * 4 + lane / 2) * kOctet;
  }
}

// Where a column lies in a row of partial sums. The low halves of a block's octets come first, so that each
// load of the output transform reads whole sectors.
__device__ __forceinline__ int partial_place(unsigned column) {
  return static_cast<int>(column / kHadamardSize * kHadamardSize + column / 4 % 2 * (kHadamardSize / 2) +
                          column % kHadamardSize / kOctet * 4 + column % 4);
}

// What turns a row's totals into output. A lane holds `Octets` octets of the block, evenly spaced: more of
// them take more registers, and fewer shuffles.
template <int Octets>
struct OutputColumns {
  static constexpr int kLanes = kBlockLanes / Octets;
  static constexpr int kSpacing = kLanes * kOctet;

  int column;
  Octet scales[Octets];
  Octet bias[Octets];

  __device__ __forceinline__ OutputColumns(const Side& out, int first) : column(first) {
#pragma unroll
    for (int j = 0; j < Octets; ++j) {
      const int at = column + j * kSpacing;
      scales[j] = load_scales(out, at);
      bias[j] = filled_octet(-0.0F);  // Adding -0 changes nothing, not even a zero's sign.
      if (out.bias != nullptr)
        bias[j] = widen(load_raw<false>(out.bias, out.bias_dtype, at, at + kOctet), out.bias_dtype);
    }
  }

  __device__ __forceinline__ void finish(const Side& out, std::int64_t row, Octet (&totals)[Octets]) const {
#pragma unroll
    for (int j = 0; j < Octets; ++j) {
      start_hadamard(totals[j]);
#pragma unroll
      for (int lane_stride = 1; lane_stride < kLanes; lane_stride *= 2)
        butterfly_across_lanes(totals[j], lane_stride);
    }
#pragma unroll
    for (int stride = 1; stride < Octets; stride *= 2) {
#pragma unroll
      for (int i = 0; i < Octets * kOctet; ++i) {
        if ((i / kOctet & stride) == 0)
          butterfly(totals[i / kOctet][i % kOctet], totals[i / kOctet + stride][i % kOctet]);
      }
    }
#pragma unroll
    for (int i = 0; i < Octets * kOctet; ++i) {
      float& value = totals[i / kOctet][i % kOctet];
      value = fmaf(value * out.hadamard_scale, scales[i / kOctet][i % kOctet], bias[i / kOctet][i % kOctet]);
    }
    const int width = row < out.rows.rows ? static_cast<int>(out.rows.columns) : 0;
    const auto store = [&](auto vector, DType dtype) {
#pragma unroll
      for (int j = 0; j < Octets; ++j)
        store_octet<vector>(out.rows.row(row), dtype, column + j * kSpacing, width, totals[j]);
    };
    if (!out.in_octets) return store(std::false_type{}, out.rows.dtype);
    if (out.rows.dtype == DType::f16) return store(std::true_type{}, DType::f16);
    if (out.rows.dtype == DType::bf16) return store(std::true_type{}, DType::bf16);
    store(std::true_type{}, DType::f32);
  }
};

}  // namespace samebits::exl3
