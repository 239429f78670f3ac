// The source of latent attention's keys, for the kernels of attention/kernels/row_*.cuh.
#pragma once

#include "ops/attention/latent/kernels/groups.cuh"

namespace samebits::latent {

// A warp takes 16 keys of each tile in turn, and lane i knows where key i lies. Holes become zeros.
template <class Shape>
class RowLoader {
 public:
  static constexpr int kTiles = 1;

  __device__ __forceinline__ RowLoader(const attention::RowWork<Call>& work)
      : call_(work.call), list_(work.list) {
    list_.length = work.end();
    place_ =
        work.start() + coord_.lane / kWarpKeys * attention::kTileKeys + first_key() + coord_.lane % kWarpKeys;
    token_ = next_token();
    later_token_ = next_token();
    page_ = page_of(token_);
    advance();
  }

  [[nodiscard]] __device__ bool widens() const { return call_.format != RowFormat::plain; }

  // Quantized rows start on their way to registers now, while their stage is still in use.
  __device__ __forceinline__ void look_up(int /*tile_start*/) {
    own_row_ = attention::pointer_of_lane(rows_, (is_second_ ? kWarpKeys : 0) + coord_.lane % kWarpKeys);
#pragma unroll
    for (uint4& codes : codes_) codes = {};
    scales_[0] = scales_[1] = 0;
    if (call_.format == RowFormat::fp8) request<Fp8Row>();
    if (call_.format == RowFormat::nvfp4) request<Nvfp4Row>();
    if (is_second_) advance();
    is_second_ = !is_second_;
  }

  template <class Between>
  __device__ __forceinline__ void fetch(int /*tile_start*/, unsigned /*which*/,
                                        attention::Stage<Shape>& stage, ptx::Eviction eviction,
                                        const Between& between) const {
    attention::for_each_key(own_row_, [&](int key, const std::byte* row, int chunk) {
      const int bytes = row != nullptr ? kChunkBytes : 0;
      const std::byte* source = (row != nullptr ? row : call_.queries.q.data) + chunk * kChunkBytes;
#pragma unroll
      for (int first = 0; first < kLatentChunks && !widens(); first += attention::kKeyLanes)
        ptx::copy_16_async(stage.k.at(first_key(), key, first + chunk), source + first * kChunkBytes, bytes,
                           eviction);
      ptx::copy_16_async(stage.k.at(first_key(), key, kLatentChunks + chunk),
                         source + rotary_offset(call_.format), call_.has_rotary() ? bytes : 0, eviction);
    });
    if (call_.format == RowFormat::fp8) {
      store_widened(stage, [](uint4 codes, float scale, bool swaps) {
        return attention::widen_fp8_group<Half>(
            {swaps ? uint4{codes.z, codes.w, codes.x, codes.y} : codes, {bits_of(scale)}});
      });
    } else if (widens()) {
      store_widened(stage, [](uint4 codes, float scale, bool swaps) {
        const Nvfp4Table<Half> table(codes.z, scale);
        return attention::Group{table(swaps ? codes.y : codes.x), table(swaps ? codes.x : codes.y)};
      });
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
  static constexpr int kScaleLanes = Fp8Row::kGroup / attention::kGroupSize;  // That share a scale.
  static_assert(2 * kWarpKeys == kWarpLanes, "a warp finds the rows of two tiles at once");
  static_assert(Shape::kHeadChunks - kLatentChunks == attention::kKeyLanes,
                "a key's lanes copy its rotary values");

  [[nodiscard]] __device__ int first_key() const { return coord_.warp * kWarpKeys; }
  // For a whole warp. Null for a hole.
  [[nodiscard]] __device__ const std::byte* row(int key) const {
    return attention::pointer_of_lane(own_row_, key);
  }

  __device__ __forceinline__ int next_token() {
    place_ += 2 * attention::kTileKeys;
    return list_.token_at(place_ - 2 * attention::kTileKeys);
  }
  [[nodiscard]] __device__ __forceinline__ int page_of(int token) const {
    const int index = call_.lookup.page_size.divide(max(token, 0));
    return token >= 0 && index < list_.pages.count ? call_.lookup.kv_indices[list_.pages.first + index] : -1;
  }

  // A row is three loads from its place: the token, the page and the row. Each starts two tiles before the
  // next.
  __device__ __forceinline__ void advance() {
    const attention::TokenRows& cache = call_.cache;
    rows_ = page_ >= 0 && page_ < call_.lookup.pages
                ? cache.data + page_ * cache.page_bytes + cache.page_size.remainder(token_) * cache.row_bytes
                : nullptr;
    attention::prefetch_key(
        rows_, static_cast<int>(rotary_offset(call_.format)) + 2 * (call_.queries.key_size - kLatentSize));
    token_ = later_token_;
    page_ = page_of(token_);
    later_token_ = next_token();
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
      const attention::Group values = widened(codes_[key], scale, swaps);
      *stage.k.at(first_key(), key, 2 * coord_.lane + int{swaps}) = values.low;
      *stage.k.at(first_key(), key, 2 * coord_.lane + int{!swaps}) = values.high;
    }
  }

  const Call& call_;
  Call::List list_;
  attention::ThreadCoord<Shape> coord_;

  // Each half of the warp has those of one tile.
  const std::byte* rows_ = nullptr;
  int page_;
  int token_;
  int later_token_;
  int place_;
  bool is_second_ = false;

  // Of the latest tile. A lane has 16 values of each quantized row, and in NVFP4 their group's scale in z.
  const std::byte* own_row_ = nullptr;
  uint4 codes_[kWarpKeys] = {};
  float scales_[kWarpKeys / kScaleLanes] = {};
};

}  // namespace samebits::latent
