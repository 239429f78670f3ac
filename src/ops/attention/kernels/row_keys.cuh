// Steps that the sources of row_attention.hpp's keys share.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "ops/attention/kernels/block.cuh"
#include "ops/attention/kernels/cache_formats.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/registers.cuh"

namespace samebits::attention {

inline constexpr int kGroupSize = 16;
inline constexpr int kWarpKeys = kTileKeys / 4;

// Sixteen adjacent values of a key, in 16 bits or as they are stored.
struct Group {
  uint4 low;
  uint4 high;
};

// From codes in `low`, and a scale in high.x.
template <class Half>
__device__ __forceinline__ Group widen_fp8_group(const Group& stored) {
  const float scale = float_from_bits(stored.high.x);
  return {widen_fp8<Half>({stored.low.x, stored.low.y}, scale),
          widen_fp8<Half>({stored.low.z, stored.low.w}, scale)};
}

// For a whole warp.
__device__ __forceinline__ const std::byte* pointer_of_lane(const std::byte* own, int lane) {
  return ptx::computed_once_global(
      std::bit_cast<const std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(own), lane)));
}

// A warp's keys of a tile, with `Lanes` lanes to each. A lane has a part in kCount of them.
template <int Lanes>
struct WarpKeys {
  static constexpr int kCount = kWarpKeys * Lanes / kWarpSize;

  WarpKeys() = default;
  // For a whole warp, whose lane first + i knows where key i lies.
  __device__ __forceinline__ WarpKeys(const std::byte* own, int first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = pointer_of_lane(own, first + key(i));
  }

  [[nodiscard]] static __device__ int lane() { return static_cast<int>(threadIdx.x % Lanes); }
  [[nodiscard]] static __device__ int key(int i) {
    return i * (kWarpSize / Lanes) + static_cast<int>(threadIdx.x % kWarpSize / Lanes);
  }

  // Where chunk `first + own` of key i goes. Only the low bits of `first` cost an instruction.
  template <class Tile>
  [[nodiscard]] static __device__ __forceinline__ uint4* place(Tile& tile, int i, int first, int own) {
    const auto warp = static_cast<int>(threadIdx.x / kWarpSize % (kTileKeys / kWarpKeys));
    return tile.at(warp * kWarpKeys, key(i) % 8, first % 8 + own) +
           (tile.at(i * (kWarpSize / Lanes) / 8 * 8, 0, first / 8 * 8) - tile.at(0, 0, 0));
  }

  // `Chunks` chunks of each key, from byte `offset` to chunk `First` on.
  template <int First, int Chunks, class Tile>
  __device__ __forceinline__ void copy(Tile& tile, std::size_t offset, ptx::Eviction eviction,
                                       int bytes = kChunkBytes) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint4* source =
          ptx::computed_once_global(reinterpret_cast<const uint4*>(rows[i]) + lane()) + offset / kChunkBytes;
#pragma unroll
      for (int chunk = 0; chunk < Chunks; chunk += Lanes)
        ptx::copy_16_async(place(tile, i, First + chunk, lane()), source + chunk, bytes, eviction);
    }
  }

  const std::byte* rows[kCount] = {};
};

// Two stages are too few to wait for DRAM in, so keys go to L2 first. A key may start anywhere in a line.
template <int Bytes>
__device__ __forceinline__ void prefetch_key(const std::byte* key) {
  constexpr int kLineBytes = 128;
#pragma unroll
  for (int offset = 0; offset < Bytes; offset += kLineBytes) ptx::prefetch_to_l2(key + offset);
  if (Bytes % kLineBytes != 0) ptx::prefetch_to_l2(key + Bytes - 1);
}

}  // namespace samebits::attention
