// The source of latent attention's keys, for the kernels of attention/kernels/row_*.cuh.
#pragma once

#include <type_traits>

#include "ops/attention/latent/kernels/groups.cuh"

namespace samebits::latent {

// A warp takes 16 keys of each tile in turn, and lane i finds key i.
template <class Shape, RowFormat Format>
class RowLoader {
 public:
  static constexpr int kTiles = 1;

  __device__ __forceinline__ explicit RowLoader(const attention::RowWork<Call>& work)
      : call_(work.call),
        list_(work.list),
        groups_(call_, list_),
        prefetches_(reads_once() && work.first_head == 0 &&
                    (widens() || call_.queries.group <= attention::kWgmmaHeads)) {
    list_.length = work.end();
    place_ = work.start() + coord_.warp * attention::kWarpKeys + coord_.lane % attention::kWarpKeys;
    const int first = next_token();
    token_ = next_token();
    later_token_ = next_token();
    const int first_page = page_of(first);
    page_ = page_of(token_);
    next_row_ = row_of(first, first_page);
    if constexpr (widens()) load_key(0, attention::pointer_of_lane(next_row_, Keys::key(0)));
  }

  static constexpr __device__ bool widens() { return Format != RowFormat::plain; }

  // A row is three loads from its place: the token, the page and the row. Each starts a tile before the next.
  // A lane widens parts of two quantized keys, each while the other is on its way to registers.
  __device__ __forceinline__ void look_up(int /*tile_start*/) {
    keys_ = Keys(next_row_, 0);
    listed_ = __ballot_sync(kAllLanes, next_row_ != attention::hole());
    next_row_ = row_of(token_, page_);
    token_ = later_token_;
    if constexpr (widens()) load_key(1, keys_.rows[1]);
    page_ = page_of(token_);
    later_token_ = next_token();
    if (prefetches_) prefetch(next_row_);
  }

  template <class Between>
  __device__ __forceinline__ void fetch(int /*tile_start*/, unsigned /*which*/,
                                        attention::Stage<Shape>& stage, ptx::Eviction /*eviction*/,
                                        const Between& between) {
    // Keys would push the segments' sums out of L2.
    const ptx::Eviction eviction = attention::eviction_of_keys(reads_once());
    if constexpr (!widens()) keys_.template copy<0, kLatentChunks>(stage.k, 0, eviction);
    keys_.template copy<kLatentChunks, Shape::kHeadChunks - kLatentChunks>(
        stage.k, rotary_offset(Format), eviction, call_.has_rotary() ? attention::kChunkBytes : 0);
    if constexpr (widens()) {
      widen_key(0, stage.k);
      load_key(0, attention::pointer_of_lane(next_row_, Keys::key(0)));
      widen_key(1, stage.k);
    }
    if (coord_.lane == 0)
      reinterpret_cast<std::uint16_t*>(&stage.listed_keys)[coord_.warp] = static_cast<std::uint16_t>(listed_);
    between();
  }

 private:
  // Either way, eight adjacent lanes store to different banks.
  static constexpr int kLanes = Format == RowFormat::plain ? 8 : 4;
  using Keys = attention::WarpKeys<kLanes>;
  static constexpr int kLatentChunks = kLatentSize * 2 / attention::kChunkBytes;
  static constexpr int kLaneGroups = kLatentSize / attention::kGroupSize / kLanes;

  __device__ __forceinline__ void load_key(int key, const std::byte* row) {
#pragma unroll
    for (int i = 0; i < kLaneGroups; ++i) stored_[key][i] = groups_.load(row, 0, i * kLanes + Keys::lane());
  }

  template <class Tile>
  __device__ __forceinline__ void widen_key(int key, Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kLaneGroups; ++i) {
      const attention::Group values = groups_.template widen<typename Shape::Half>(stored_[key][i], 0);
      *Keys::place(tile, key, i * 2 * kLanes, 2 * Keys::lane()) = values.low;
      *Keys::place(tile, key, i * 2 * kLanes, 2 * Keys::lane() + 1) = values.high;
    }
  }

  // In prefill, L2 has most keys from other rows.
  [[nodiscard]] __device__ bool reads_once() const {
    return call_.queries.rows <= kMostDecodingRows * call_.lookup.requests;
  }
  static constexpr int kMostDecodingRows = 17;  // A token and its drafts.

  // Each half of the warp takes half of a row. Where two blocks copy the same plain rows, this would have
  // DRAM send many of them twice.
  __device__ __forceinline__ void prefetch(const std::byte* row) const {
    constexpr int kHalfBytes = rotary_offset(Format) / 2 + kLatentRotarySize;
    const int back = call_.has_rotary() ? 0 : 2 * kLatentRotarySize;
    attention::prefetch_key<kHalfBytes>(row + coord_.lane / attention::kWarpKeys * (kHalfBytes - back));
  }

  __device__ __forceinline__ int next_token() {
    place_ += attention::kTileKeys;
    return list_.token_at(place_ - attention::kTileKeys);
  }
  [[nodiscard]] __device__ __forceinline__ int page_of(int token) const {
    const int index = call_.lookup.page_size.divide(max(token, 0));
    return token >= 0 && index < list_.pages.count ? call_.lookup.kv_indices[list_.pages.first + index] : -1;
  }
  [[nodiscard]] __device__ __forceinline__ const std::byte* row_of(int token, int page) const {
    const attention::TokenRows& cache = call_.cache;
    const int own = call_.deal.own_page(page);
    const std::byte* row =
        cache.data + own * cache.page_bytes + cache.page_size.remainder(max(token, 0)) * cache.row_bytes;
    return own >= 0 && page < call_.lookup.pages ? row : attention::hole();
  }

  const Call& call_;
  Call::List list_;
  Groups<Format> groups_;
  bool prefetches_;
  attention::ThreadCoord<Shape> coord_;

  // Of the next three tiles.
  const std::byte* next_row_;
  int page_;
  int token_;
  int later_token_;
  int place_;

  // Of the latest tile.
  Keys keys_;
  unsigned listed_ = 0;
  attention::Group stored_[Keys::kCount][kLaneGroups] = {};
};

struct RowLoaders {
  template <class Shape, class Body>
  static __device__ __forceinline__ void with_source(const Call& call, const Body& body) {
    if (call.format == RowFormat::plain)
      return body(std::type_identity<RowLoader<Shape, RowFormat::plain>>{});
    if (call.format == RowFormat::fp8) return body(std::type_identity<RowLoader<Shape, RowFormat::fp8>>{});
    body(std::type_identity<RowLoader<Shape, RowFormat::nvfp4>>{});
  }
};

}  // namespace samebits::latent
