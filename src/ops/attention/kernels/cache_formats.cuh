// Quantized cache rows in kernels, eight values at a time.
#pragma once

#include <cstdint>

#include "ops/attention/cache_formats.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/kernels/widen_codes.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/registers.cuh"

namespace samebits::attention {

__device__ __forceinline__ std::uint32_t largest_magnitude(const Vec8& values) {
  std::uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) largest = max(largest, magnitude_bits(values[i]));
  return largest;
}

// Of each run of `lanes` lanes, a power of two. For a whole warp.
__device__ __forceinline__ std::uint32_t largest_over_lanes(std::uint32_t largest, int lanes) {
#pragma unroll
  for (int step = 1; step < kWarpLanes; step *= 2) {
    if (step < lanes) largest = max(largest, __shfl_xor_sync(samebits::kAllLanes, largest, step));
  }
  return largest;
}

__device__ __forceinline__ uint2 fp8_cache_codes(const Vec8& values, float scale) {
  std::uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kVecSize; ++i)
    words[i / 4] |= std::uint32_t{fp8_cache_code(values[i], scale).bits} << i % 4 * 8;
  return {words[0], words[1]};
}

// For a whole warp, in which a head's vectors lie in `lanes` adjacent lanes. A null `head` stores nothing.
__device__ __forceinline__ void store_fp8_head(std::byte* head, int column, const Vec8& values, int lanes) {
  const float scale = fp8_cache_scale(largest_over_lanes(largest_magnitude(values), lanes));
  if (head == nullptr) return;
  *reinterpret_cast<uint2*>(head + column) = fp8_cache_codes(values, scale);
  if (column == 0) *reinterpret_cast<Fp8HeadTail*>(head + lanes * kVecSize) = {scale, 0};
}

// A hole reads these, which are zeros in any format. So no load needs a branch.
static __device__ uint4 hole_bytes[576 / kVecSize];

__device__ __forceinline__ const std::byte* hole() { return reinterpret_cast<const std::byte*>(hole_bytes); }
__device__ __forceinline__ const std::byte* or_hole(const std::byte* key) {
  return key != nullptr ? key : hole();
}

// A warp's run of `Keys` heads on its way from an FP8 cache to a tile. The steps are apart so that loads
// overlap.
template <class Shape, int Keys>
class Fp8Run {
 public:
  // head_of(key) is null for a head of zeros. It reads past L1, where a line may be older than its last
  // tokens.
  template <class HeadOf>
  __device__ __forceinline__ explicit Fp8Run(const HeadOf& head_of) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const std::byte* head = ptx::computed_once_global(or_hole(head_of(key(turn))));
      const uint2* codes = ptx::computed_once_global(reinterpret_cast<const uint2*>(head) + lane());
#pragma unroll
      for (int i = 0; i < kChunks; ++i) codes_[turn][i] = __ldcg(codes + i * kLanes);
      scales_[turn] = __ldcg(reinterpret_cast<const float*>(head + Shape::kHeadSize));
    }
  }

  template <class Tile>
  __device__ __forceinline__ void store(Tile& tile, int first_key) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      uint4* target = tile.at(first_key, key(turn % 2), lane()) + turn / 2 * 8 * Shape::kHeadChunks;
#pragma unroll
      for (int i = 0; i < kChunks; ++i)
        target[i * kLanes] = widen_fp8<typename Shape::Half>(codes_[turn][i], scales_[turn]);
    }
  }

 private:
  static constexpr int kLanes = 8;  // To a key.
  static constexpr int kTurns = Keys * kLanes / kWarpLanes;
  static constexpr int kChunks = Shape::kHeadChunks / kLanes;

  static __device__ int lane() { return static_cast<int>(threadIdx.x % kLanes); }
  static __device__ int key(int turn) {
    return turn * (kWarpLanes / kLanes) + static_cast<int>(threadIdx.x % kWarpLanes / kLanes);
  }

  uint2 codes_[kTurns][kChunks];
  float scales_[kTurns];
};

// The same for heads that are evenly spaced. They wait in the tile's own rows, where they are then widened,
// so they take no registers on their way. A head starts at a multiple of 8 bytes, and is copied from one
// of 16. A whole run of packed heads is copied as it lies.
template <class Shape, int Keys>
class Fp8Rows {
 public:
  // For a whole warp. The heads from `keys` on become zeros.
  __device__ __forceinline__ void copy(const std::byte* first, std::int64_t pitch, int keys,
                                       ptx::Eviction eviction) {
    const auto start = reinterpret_cast<std::uintptr_t>(first);
    const bool is_packed = pitch == kHeadBytes && start % sizeof(uint4) == 0 && keys >= Keys;
    if (lane() == 0)
      layout_ = is_packed ? kPacked : static_cast<unsigned>((start & 8) | ((start + pitch) & 8) << 1);
    if (is_packed) {
      constexpr int kAll = Keys * kHeadBytes / sizeof(uint4);
      const uint4* source = reinterpret_cast<const uint4*>(first) + lane();
#pragma unroll
      for (int done = 0; done < kAll; done += kWarpLanes) {
        if (done + lane() < kAll) ptx::copy_16_async(chunks_ + lane() + done, source + done, 16, eviction);
      }
      return;
    }
    const auto chunk_of = [&](int key, int chunk) {
      return reinterpret_cast<const std::byte*>(((start + key * pitch) & ~std::uintptr_t{15}) +
                                                chunk * sizeof(uint4));
    };
    // An even number of keys at once keeps the alignment. Each head's last chunk follows by itself.
    constexpr int kLanes = kChunks - 1;
    constexpr int kKeysAtOnce = kWarpLanes / kLanes;
    const int key = lane() / kLanes;
    const std::byte* source = chunk_of(key, lane() % kLanes);
#pragma unroll
    for (int done = 0; done < Keys; done += kKeysAtOnce, source += kKeysAtOnce * pitch) {
      ptx::copy_16_async(chunks_ + (lane() + key) + done * kChunks, source, key + done < keys ? 16 : 0,
                         eviction);
    }
    if (lane() < Keys)
      ptx::copy_16_async(chunks_ + lane() * kChunks + kLanes, chunk_of(lane(), kLanes),
                         lane() < keys ? 16 : 0, eviction);
  }

  // For a whole warp, once every lane's copies have landed.
  template <class Tile>
  __device__ __forceinline__ void widen(Tile& tile, int first_key) const {
    constexpr int kKeysAtOnce = kWarpLanes / Shape::kHeadChunks;
    constexpr int kTurns = Keys / kKeysAtOnce;
    const int chunk = lane() % Shape::kHeadChunks;
    const unsigned layout = layout_;
    const unsigned row_bytes = (layout & kPacked) != 0 ? kHeadBytes : kChunks * sizeof(uint4);
    uint2 codes[kTurns];
    float scales[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int key = turn * kKeysAtOnce + lane() / Shape::kHeadChunks;
      const auto* head =
          reinterpret_cast<const std::byte*>(chunks_) + (key * row_bytes + (layout >> key % 2 & 8));
      codes[turn] = reinterpret_cast<const uint2*>(head)[chunk];
      scales[turn] = *reinterpret_cast<const float*>(head + Shape::kHeadSize);
    }
    __syncwarp();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      *tile.at(first_key, turn * kKeysAtOnce + lane() / Shape::kHeadChunks, chunk) =
          widen_fp8<typename Shape::Half>(codes[turn], scales[turn]);
    }
  }

 private:
  static constexpr int kHeadBytes = Shape::kHeadSize + sizeof(Fp8HeadTail);
  static constexpr int kChunks = Shape::kHeadSize / sizeof(uint4) + 1;
  static constexpr unsigned kPacked = 1;

  static __device__ int lane() { return static_cast<int>(threadIdx.x % kWarpLanes); }

  uint4 chunks_[Keys * kChunks];
  // kPacked, or bits 3 and 4 if the even and the odd heads start 8 bytes into a chunk. Any value is safe.
  unsigned layout_;
};

}  // namespace samebits::attention
