// Latent attention is the kernel of attention/kernels/row_block.cuh, with this source of keys.
#include <array>

#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/attention/kernels/row_block.cuh"
#include "ops/attention/latent/op.hpp"

namespace samebits::latent {
namespace {

using attention::kChunkBytes;
using attention::kTileKeys;

template <class Shape>
class RowLoader {
 public:
  static constexpr int kWarpKeys = Shape::kSliceKeys;
  static constexpr int kTiles = kWarpLanes / kWarpKeys;  // Each lane finds one slot.

  __device__ RowLoader(const Call& call, const Call::List& list, int /*kv_head*/)
      : call_(call), list_(list) {}

  [[nodiscard]] __device__ bool widens() const { return call_.format != RowFormat::plain; }

  __device__ __forceinline__ void look_up(int tile_start) {
    slot_ = call_.slot_at(
        list_, tile_start + coord_.lane / kWarpKeys * kTileKeys + first_key() + coord_.lane % kWarpKeys);
  }

  // Holes become zeros.
  template <class Between>
  __device__ __forceinline__ void fetch(int /*tile_start*/, unsigned which, attention::Stage<Shape>& stage,
                                        ptx::Eviction eviction, const Between& between) const {
    const int slot =
        __shfl_sync(kAllLanes, slot_, static_cast<int>(which) * kWarpKeys + coord_.lane % kWarpKeys);
    const Keys keys{call_.cache.at(max(slot, 0)), __ballot_sync(kAllLanes, slot >= 0) & 0xFFFF};
    const auto copy = [&](int key, int chunk, std::size_t offset) {
      const bool exists = keys.has(key) && (chunk < kLatentChunks || call_.has_rotary());
      ptx::copy_16_async(stage.k.at(first_key(), key, chunk), keys.row(key) + (exists ? offset : 0),
                         exists ? kChunkBytes : 0, eviction);
    };

    const int rotary_chunk = coord_.lane % kRotaryChunks;
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += kWarpLanes / kRotaryChunks) {
      copy(first + coord_.lane / kRotaryChunks, kLatentChunks + rotary_chunk,
           rotary_offset(call_.format) + std::size_t{kChunkBytes} * rotary_chunk);
    }
    if (widens()) {
      widen_latents(keys, stage);
    } else {
#pragma unroll
      for (int i = 0; i < kWarpKeys * kLaneChunks; ++i) {
        const int chunk = i % kLaneChunks * kWarpLanes + coord_.lane;
        copy(i / kLaneChunks, chunk, std::size_t{kChunkBytes} * chunk);
      }
    }
    if (coord_.lane == 0) reinterpret_cast<std::uint16_t*>(&stage.listed_keys)[coord_.warp] = keys.present;
    between();
  }

 private:
  static constexpr int kLatentChunks = kLatentSize * 2 / kChunkBytes;
  static constexpr int kRotaryChunks = Shape::kHeadChunks - kLatentChunks;
  static constexpr int kLaneChunks = kLatentChunks / kWarpLanes;

  // The warp's. Lane i knows where key i lies.
  struct Keys {
    const std::byte* own;
    unsigned present;

    [[nodiscard]] __device__ bool has(int key) const { return (present >> key & 1) != 0; }
    // For a whole warp.
    [[nodiscard]] __device__ const std::byte* row(int key) const {
      return attention::pointer_of_lane(own, key);
    }
  };

  [[nodiscard]] __device__ int first_key() const { return coord_.warp * kWarpKeys; }

  // A lane takes 16 values of each row. All loads start before the first is used.
  __device__ __forceinline__ void widen_latents(const Keys& keys, attention::Stage<Shape>& stage) const {
    const bool is_fp8 = call_.format == RowFormat::fp8;
    uint4 codes[kWarpKeys] = {};  // NVFP4 has its group's scale in z.
    float scales[kWarpKeys] = {};
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      const std::byte* stored = keys.row(key);
      if (keys.has(key) && is_fp8) {
        const auto& row = *reinterpret_cast<const Fp8Row*>(stored);
        codes[key] = reinterpret_cast<const uint4*>(row.codes)[coord_.lane];
        scales[key] = row.scales[coord_.lane * kLaneChunks * kVecSize / Fp8Row::kGroup];
      } else if (keys.has(key)) {
        const auto& row = *reinterpret_cast<const Nvfp4Row*>(stored);
        const uint2 nibbles = reinterpret_cast<const uint2*>(row.codes)[coord_.lane];
        codes[key] = {nibbles.x, nibbles.y, row.scales[coord_.lane].bits, 0};
        scales[key] = row.token_scale;
      }
    }

#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      const uint4 own = codes[key];
      const float scale = is_fp8 ? scales[key] : widen(E4m3{static_cast<std::uint8_t>(own.z)}) * scales[key];
      *stage.k.at(first_key(), key, 2 * coord_.lane) =
          widen_fp8<typename Shape::Half>(is_fp8 ? uint2{own.x, own.y} : e2m1_as_e4m3(own.x), scale);
      *stage.k.at(first_key(), key, 2 * coord_.lane + 1) =
          widen_fp8<typename Shape::Half>(is_fp8 ? uint2{own.z, own.w} : e2m1_as_e4m3(own.y), scale);
    }
  }

  const Call& call_;
  Call::List list_;
  int slot_ = -1;
  attention::ThreadCoord<Shape> coord_;
};

void attend(const LatentAttention& op, const Launch& launch) {
  attention::launch_rows<kLatentRowSize, kLatentSize, RowLoader>(Call(op), attention::kOrderSince, launch);
}

}  // namespace

std::span<const Variant<LatentAttention>> attention_variants() {
  static constexpr std::array<Variant<LatentAttention>, 2> kVariants{
      {{attention::kWalk, attend},
       {attention::kSplit, attend, nullptr, attention::split_workspace_bytes<Call>}}};
  return kVariants;
}

std::string_view choose_attention(const LatentAttention& op) {
  return attention::choose_rows(Call(op), op.q.device);
}

}  // namespace samebits::latent
