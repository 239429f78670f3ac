// Eight adjacent values of a row: what one thread of a row kernel loads and stores at a time.
//
// With Vector set, rows start on 16-byte boundaries and hold whole octets. Without it they are read and
// written value by value, at any alignment and width.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/matrix.hpp"
#include "numerics/formats.hpp"

namespace samebits {

inline constexpr int kOctet = 8;
inline constexpr int kWarpLanes = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Whether rows of `width` values in these Matrix or HeadRows operands allow Vector.
template <class... Rows>
bool whole_aligned_octets(std::int64_t width, const Rows&... rows) {
  return width % kOctet == 0 && (rows.rows_aligned(sizeof(uint4)) && ...);
}

struct Octet {
  float values[kOctet];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

// An octet as it lies in memory; 16-bit values fill the first four words. Widening is a step of its own
// because it waits for the data, and a thread should first start all of its loads.
struct RawOctet {
  std::uint32_t words[kOctet];
};

__device__ __forceinline__ const std::byte* address_of(const void* row, DType dtype, int column) {
  return static_cast<const std::byte*>(row) +
         (static_cast<std::size_t>(column) << (dtype == DType::f32 ? 2 : 1));
}

// Columns from `width` on read as zero, and touch no memory.
template <bool Vector>
__device__ __forceinline__ RawOctet load_raw(const void* row, DType dtype, int column, int width) {
  const std::byte* source = address_of(row, dtype, column);
  if constexpr (Vector) {
    uint4 low{};
    uint4 high{};
    if (column < width) low = reinterpret_cast<const uint4*>(source)[0];
    if (column < width && dtype == DType::f32) high = reinterpret_cast<const uint4*>(source)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  } else {
    RawOctet raw{};
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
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

__device__ __forceinline__ Octet widen(const RawOctet& raw, DType dtype) {
  Octet octet;
  if (dtype == DType::f32) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) octet[i] = float_from_bits(raw.words[i]);
  } else if (dtype == DType::bf16) {
#pragma unroll
    for (int i = 0; i < kOctet; i += 2) {
      octet[i] = float_from_bits(raw.words[i / 2] << 16);
      octet[i + 1] = float_from_bits(raw.words[i / 2] & 0xFFFF0000);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      octet[i] = widen(F16{static_cast<std::uint16_t>(raw.words[i / 2] >> (i % 2 * 16))});
    }
  }
  return octet;
}

template <class Half>
__device__ __forceinline__ uint4 narrow_octet(const Octet& octet) {
  return {narrow_pair<Half>(octet[0], octet[1]), narrow_pair<Half>(octet[2], octet[3]),
          narrow_pair<Half>(octet[4], octet[5]), narrow_pair<Half>(octet[6], octet[7])};
}

// Narrows and stores the columns before `width`.
template <bool Vector>
__device__ __forceinline__ void store_octet(void* row, DType dtype, int column, int width,
                                            const Octet& octet) {
  if constexpr (Vector) {
    if (column >= width) return;
    if (dtype == DType::f32) {
#pragma unroll
      for (int i = 0; i < kOctet; i += 4) {
        *reinterpret_cast<float4*>(static_cast<float*>(row) + column + i) = {
            narrow<float>(octet[i]), narrow<float>(octet[i + 1]), narrow<float>(octet[i + 2]),
            narrow<float>(octet[i + 3])};
      }
    } else {
      *reinterpret_cast<uint4*>(static_cast<std::uint16_t*>(row) + column) =
          dtype == DType::bf16 ? narrow_octet<Bf16>(octet) : narrow_octet<F16>(octet);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (column + i < width) store_float(row, dtype, column + i, octet[i]);
    }
  }
}

__device__ __forceinline__ Octet filled_octet(float value) {
  return {{value, value, value, value, value, value, value, value}};
}

// What a store as bf16 or f16 and a load would give: a fused kernel's way from one step to the next.
__device__ __forceinline__ RawOctet narrowed(const Octet& octet, DType dtype) {
  const uint4 words = dtype == DType::bf16 ? narrow_octet<Bf16>(octet) : narrow_octet<F16>(octet);
  return {{words.x, words.y, words.z, words.w}};
}

}  // namespace samebits
