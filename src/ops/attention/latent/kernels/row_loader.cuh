// The source of latent attention's keys, for the kernels of attention/kernels/row_*.cuh.
#pragma once

#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/attention/kernels/row_block.cuh"
#include "ops/attention/latent/op.hpp"

namespace samebits::latent {

// A warp takes 16 keys of each tile in turn, and lane i knows where key i lies. Holes become zeros.
template <class Shape>
class RowLoader {
 public:
  static constexpr int kTiles = 1;

  __device__ RowLoader(const Call& call, const Call::List& list, int /*kv_head*/)
      : call_(call), list_(list) {}

  [[nodiscard]] __device__ bool widens() const { return call_.format != RowFormat::plain; }

  // Quantized rows start on their way to registers now, while their stage is still in use.
  __device__ __forceinline__ void look_up(int tile_start) {
    const int slot = next_slot(tile_start);
    own_row_ = slot >= 0 ? call_.cache.at(slot) : nullptr;
#pragma unroll
    for (uint4& codes : codes_) codes = {};
    scales_[0] = scales_[1] = 0;
    if (call_.format == RowFormat::fp8) request<Fp8Row>();
    if (call_.format == RowFormat::nvfp4) request<Nvfp4Row>();
  }

  template <class Between>
  __device__ __forceinline__ void fetch(int /*tile_start*/, unsigned /*which*/,
                                        attention::Stage<Shape>& stage, ptx::Eviction eviction,
                                        const Between& between) const {
    const auto copy = [&](const std::byte* stored, std::size_t offset, int key, int chunk) {
      ptx::copy_16_async(stage.k.at(first_key(), key, chunk),
                         stored != nullptr ? stored + offset : call_.queries.q.data,
                         stored != nullptr ? kChunkBytes : 0, eviction);
    };
    const int rotary_chunk = coord_.lane % kRotaryChunks;
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += kWarpLanes / kRotaryChunks) {
      const int key = first + coord_.lane / kRotaryChunks;
      const std::byte* stored = row(key);
      copy(call_.has_rotary() ? stored : nullptr,
           rotary_offset(call_.format) + std::size_t{kChunkBytes} * rotary_chunk, key,
           kLatentChunks + rotary_chunk);
    }
    if (call_.format == RowFormat::fp8) {
      store_widened(stage, [](uint4 codes, float scale, bool second) {
        return widen_fp8<Half>(second ? uint2{codes.z, codes.w} : uint2{codes.x, codes.y}, scale);
      });
    } else if (widens()) {
      store_widened(stage, [](uint4 codes, float scale, bool second) {
        return widen_fp8<Half>(e2m1_as_e4m3(second ? codes.y : codes.x),
                               widen(E4m3{static_cast<std::uint8_t>(codes.z)}) * scale);
      });
    } else {
#pragma unroll 4
      for (int key = 0; key < kWarpKeys; ++key) {
        const std::byte* latent = row(key);
#pragma unroll
        for (int chunk = coord_.lane, i = 0; i < kLaneChunks; ++i, chunk += kWarpLanes)
          copy(latent, std::size_t{kChunkBytes} * chunk, key, chunk);
      }
    }
    const auto present = static_cast<std::uint16_t>(__ballot_sync(kAllLanes, own_row_ != nullptr));
    if (coord_.lane == 0) reinterpret_cast<std::uint16_t*>(&stage.listed_keys)[coord_.warp] = present;
    between();
  }

 private:
  using Half = typename Shape::Half;
  static constexpr int kChunkBytes = attention::kChunkBytes;
  static constexpr int kWarpKeys = Shape::kSliceKeys;
  static constexpr int kLatentChunks = kLatentSize * 2 / kChunkBytes;
  static constexpr int kRotaryChunks = Shape::kHeadChunks - kLatentChunks;
  static constexpr int kLaneChunks = kLatentChunks / kWarpLanes;
  static constexpr int kScaleLanes = Fp8Row::kGroup / (kLaneChunks * kVecSize);  // That share a scale.
  static constexpr int kSlots = 4;  // That a lane finds at a time.
  static_assert(2 * kWarpKeys == kWarpLanes && kLaneChunks == 2, "a warp's slots are of two tiles");

  [[nodiscard]] __device__ int first_key() const { return coord_.warp * kWarpKeys; }
  // For a whole warp. Null for a hole.
  [[nodiscard]] __device__ const std::byte* row(int key) const {
    return attention::pointer_of_lane(own_row_, key);
  }

  // A slot takes two loads, one after the other, so those of eight tiles wait together.
  __device__ __forceinline__ int next_slot(int tile_start) {
    if (tiles_ % (2 * kSlots) == 0) {
      const int first =
          tile_start + coord_.lane / kWarpKeys * attention::kTileKeys + first_key() + coord_.lane % kWarpKeys;
#pragma unroll
      for (int i = 0; i < kSlots; ++i) slots_[i] = list_.token_at(first + 2 * i * attention::kTileKeys);
      call_.lookup.resolve(list_.pages, slots_);
    } else if (tiles_ % 2 == 0) {
#pragma unroll
      for (int i = 1; i < kSlots; ++i) slots_[i - 1] = slots_[i];
    }
    return __shfl_sync(kAllLanes, slots_[0],
                       static_cast<int>(tiles_++ % 2) * kWarpKeys + coord_.lane % kWarpKeys);
  }

  [[nodiscard]] __device__ uint4 codes_of(const Fp8Row& row) const {
    return reinterpret_cast<const uint4*>(row.codes)[coord_.lane];
  }
  [[nodiscard]] __device__ uint4 codes_of(const Nvfp4Row& row) const {
    const uint2 nibbles = reinterpret_cast<const uint2*>(row.codes)[coord_.lane];
    return {nibbles.x, nibbles.y, row.scales[coord_.lane].bits, 0};
  }
  [[nodiscard]] __device__ float scale_of(const Fp8Row& row) const {
    return row.scales[coord_.lane / kScaleLanes];
  }
  [[nodiscard]] static __device__ float scale_of(const Nvfp4Row& row) { return row.token_scale; }

  template <class Row>
  __device__ __forceinline__ void request() {
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      const auto* stored = reinterpret_cast<const Row*>(row(key));
      if (stored != nullptr) codes_[key] = codes_of(*stored);
    }
#pragma unroll
    for (int i = 0; i < kWarpKeys / kScaleLanes; ++i) {
      const int key = i * kScaleLanes + coord_.lane % kScaleLanes;
      const auto* stored = reinterpret_cast<const Row*>(row(key));
      if (stored != nullptr) scales_[i] = scale_of(*stored);
    }
  }

  template <class Widen>
  __device__ __forceinline__ void store_widened(attention::Stage<Shape>& stage, const Widen& widened) const {
    // Four lanes of each eight start with their second chunk, so that all store to different banks.
    const bool swaps = coord_.lane / 4 % 2 != 0;
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      const float scale = __shfl_sync(kAllLanes, scales_[key / kScaleLanes], key, kScaleLanes);
      *stage.k.at(first_key(), key, 2 * coord_.lane + int{swaps}) = widened(codes_[key], scale, swaps);
      *stage.k.at(first_key(), key, 2 * coord_.lane + int{!swaps}) = widened(codes_[key], scale, !swaps);
    }
  }

  const Call& call_;
  Call::List list_;
  attention::ThreadCoord<Shape> coord_;
  unsigned tiles_ = 0;
  int slots_[kSlots] = {};

  // Of the latest tile. A lane has 16 values of each quantized row, and in NVFP4 their group's scale in z.
  const std::byte* own_row_ = nullptr;
  uint4 codes_[kWarpKeys] = {};
  float scales_[kWarpKeys / kScaleLanes] = {};
};

}  // namespace samebits::latent
