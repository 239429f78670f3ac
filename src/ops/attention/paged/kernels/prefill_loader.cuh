// A loading warp of the wgmma kernel. It copies whole tiles by itself, so it can wait for each to land while
// the others keep memory busy. Unlike TMA, cp.async takes any strides and can stop at a request's last
// token.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention/kernels/tile.cuh"
#include "ops/attention/paged/kernels/prefill_block.cuh"
#include "ptx/async_copy.cuh"

namespace samebits::attention::prefill {

template <class Half, int HeadSize>
class Loader {
 public:
  __device__ Loader(const Params& p, Memory<HeadSize>& memory, int stage)
      : p_(p), memory_(memory), stage_(stage) {}

  __device__ __forceinline__ void run() const {
    if (kStages < kLoadingWarps && stage_ >= kStages) return;
    const BlockWork& work = memory_.work;
    const Cache& cache = p_.call.cache;
#pragma unroll 1
    for (int tile = stage_; tile * kTileKeys < work.keys; tile += kStages) {
      const int start = tile * kTileKeys;
      const int slot = locate(start + lane_ % kRuns * kRunKeys);

      memory_.k_ring.wait_until_empty(tile);
      // NaN keys break exactly the rows that attend to a page outside the cache.
      copy(cache.k, slot, work.keys - start, ~0U, memory_.k[stage_]);
      ptx::publish_to_async_readers();
      memory_.k_ring.mark_full(tile);

      memory_.v_ring.wait_until_empty(tile);
      copy(cache.v, slot, work.keys - start, 0, memory_.v[stage_]);
      if (min(work.keys, start + kTileKeys) > work.common_keys) remove_non_finite(start);
      ptx::publish_to_async_readers();
      memory_.v_ring.mark_full(tile);
    }
  }

 private:
  static constexpr int kStages = WgmmaShape<HeadSize>::kStages;
  static constexpr int kRunKeys = 16;  // These lie in one page.
  static constexpr int kRuns = kTileKeys / kRunKeys;
  static constexpr int kHeadChunks = HeadSize * 2 / kChunkBytes;
  static constexpr int kKeysInCopy = kWarpSize / kHeadChunks;
  static constexpr int kNoSlot = -1;

  [[nodiscard]] __device__ int chunk() const { return lane_ % kHeadChunks; }
  [[nodiscard]] __device__ int first_key() const { return lane_ / kHeadChunks; }

  // Where this lane's chunk of a key goes.
  [[nodiscard]] __device__ uint4* place(std::byte* tile, int key) const {
    return reinterpret_cast<uint4*>(tile + chunk() / 8 * kPanelBytes + key * kRowBytes) +
           ((chunk() ^ key) & 7);
  }

  [[nodiscard]] __device__ __forceinline__ int locate(int position) const {
    if (position >= memory_.work.keys) return kNoSlot;
    const int index = p_.page_size.divide(position);
    const int page = p_.call.kv_indices[memory_.work.request.first_page + index];
    return p_.call.cache.has_page(page) ? position + (page - index) * p_.page_size.value : kNoSlot;
  }

  // Lane r has the first slot of run r. A run without one is filled with `missing`, and in the others keys
  // from `live_keys` on become zeros.
  __device__ __forceinline__ void copy(const Pages& pages, int slots, int live_keys, std::uint32_t missing,
                                       std::byte* tile) const {
#pragma unroll 1
    for (int run = 0; run < kRuns; ++run, tile += kRunKeys * kRowBytes, live_keys -= kRunKeys) {
      const int slot = __shfl_sync(kAllLanes, slots, run);
      if (slot == kNoSlot) {
#pragma unroll 1
        for (int key = first_key(); key < kRunKeys; key += kKeysInCopy)
          *place(tile, key) = {missing, missing, missing, missing};
        continue;
      }
      const int page = p_.page_size.divide(slot);
      const std::byte* source =
          pages.at(page, slot - page * p_.page_size.value + first_key(), kv_head_) + chunk() * kChunkBytes;
#pragma unroll
      for (int step = 0; step < kRunKeys; step += kKeysInCopy) {
        const int key = first_key() + step;
        ptx::copy_16_async(place(tile, key), source, key < live_keys ? kChunkBytes : 0);
        source += kKeysInCopy * pages.token_bytes;
      }
    }
    ptx::wait_for_all_copies();
  }

  // For values that some queries must not see: 0 x inf would be NaN. Each lane looks at what it copied.
  __device__ __forceinline__ void remove_non_finite(int start) const {
#pragma unroll 2
    for (int key = first_key(); key < kTileKeys; key += kKeysInCopy) {
      uint4* values = place(memory_.v[stage_], key);
      const uint4 pairs = *values;
      if (!has_non_finite<Half>(pairs.x) && !has_non_finite<Half>(pairs.y) &&
          !has_non_finite<Half>(pairs.z) && !has_non_finite<Half>(pairs.w)) {
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        std::uint16_t& bits = reinterpret_cast<std::uint16_t*>(values)[i];
        if (!has_non_finite<Half>(bits)) continue;
        bits = 0;
        atomicMin(&memory_.first_non_finite[chunk() * 8 + i], start + key);
      }
    }
  }

  const Params& p_;
  Memory<HeadSize>& memory_;
  int stage_;
  int lane_ = static_cast<int>(threadIdx.x % kWarpSize);
  int kv_head_ = own_kv_head(p_.call);
};

}  // namespace samebits::attention::prefill
