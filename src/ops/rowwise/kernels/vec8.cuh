// A vector is eight adjacent values of a row: what one thread of a row kernel loads and stores at a time.
//
// With `Vector` set, rows start on 16-byte boundaries and hold whole vectors. Without it they are read and
// written value by value, at any alignment and width.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/matrix.hpp"
#include "numerics/formats.hpp"

namespace samebits {

inline constexpr int kVecSize = 8;
inline constexpr int kWarpLanes = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Whether rows of `width` values in these Matrix or HeadRows operands allow Vector.
template <class... Rows>
bool whole_aligned_vecs(std::int64_t width, const Rows&... rows) {
  return width % kVecSize == 0 && (rows.rows_aligned(sizeof(uint4)) && ...);
}

struct Vec8 {
  float values[kVecSize];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

// A vector as it lies in memory; 16-bit values fill the first four words. Widening is a step of its own
// because it waits for the data, and a thread should first start all of its loads.
struct RawVec8 {
  std::uint32_t words[kVecSize];
};

__device__ __forceinline__ const std::byte* address_of(const void* row, DType dtype, int column) {
  return static_cast<const std::byte*>(row) +
         (static_cast<std::size_t>(column) << (dtype == DType::f32 ? 2 : 1));
}

// Columns from `width` on read as zero, and touch no memory.
template <bool Vector>
__device__ __forceinline__ RawVec8 load_raw(const void* row, DType dtype, int column, int width) {
  const std::byte* source = address_of(row, dtype, column);
  if constexpr (Vector) {
    uint4 low{};
    uint4 high{};
    if (column < width) low = reinterpret_cast<const uint4*>(source)[0];
    if (column < width && dtype == DType::f32) high = reinterpret_cast<const uint4*>(source)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  } else {
    RawVec8 raw{};
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (column + i >= width) continue;
      if (dtype == DType::f32) {
        raw.words[i] = reinterpret_cast<const std::uint32_t*>(source)[i];
      } else {
        raw.words[i / 2] |= std::uint32_t{reinterpret_cast<const std::uint16_t*>(source)[i]} << (i % 2 * 16);
      }
    }
    return raw;
  }
}

__device__ __forceinline__ Vec8 widen(const RawVec8& raw, DType dtype) {
  Vec8 vec;
  if (dtype == DType::f32) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) vec[i] = float_from_bits(raw.words[i]);
  } else if (dtype == DType::bf16) {
#pragma unroll
    for (int i = 0; i < kVecSize; i += 2) {
      vec[i] = float_from_bits(raw.words[i / 2] << 16);
      vec[i + 1] = float_from_bits(raw.words[i / 2] & 0xFFFF0000);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      vec[i] = widen(F16{static_cast<std::uint16_t>(raw.words[i / 2] >> (i % 2 * 16))});
    }
  }
  return vec;
}

template <class Half>
__device__ __forceinline__ uint4 narrow_vec(const Vec8& vec) {
  return {narrow_pair<Half>(vec[0], vec[1]), narrow_pair<Half>(vec[2], vec[3]),
          narrow_pair<Half>(vec[4], vec[5]), narrow_pair<Half>(vec[6], vec[7])};
}

// Narrows and stores the columns before `width`.
template <bool Vector>
__device__ __forceinline__ void store_vec(void* row, DType dtype, int column, int width, const Vec8& vec) {
  if constexpr (Vector) {
    if (column >= width) return;
    if (dtype == DType::f32) {
#pragma unroll
      for (int i = 0; i < kVecSize; i += 4) {
        *reinterpret_cast<float4*>(static_cast<float*>(row) + column + i) = {
            narrow<float>(vec[i]), narrow<float>(vec[i + 1]), narrow<float>(vec[i + 2]),
            narrow<float>(vec[i + 3])};
      }
    } else {
      *reinterpret_cast<uint4*>(static_cast<std::uint16_t*>(row) + column) =
          dtype == DType::bf16 ? narrow_vec<Bf16>(vec) : narrow_vec<F16>(vec);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (column + i < width) store_float(row, dtype, column + i, vec[i]);
    }
  }
}

__device__ __forceinline__ Vec8 filled_vec(float value) {
  return {{value, value, value, value, value, value, value, value}};
}

// What a store as bf16 or f16 and a load would give: a fused kernel's way from one step to the next.
__device__ __forceinline__ RawVec8 narrowed(const Vec8& vec, DType dtype) {
  const uint4 words = dtype == DType::bf16 ? narrow_vec<Bf16>(vec) : narrow_vec<F16>(vec);
  return {{words.x, words.y, words.z, words.w}};
}

}  // namespace samebits
