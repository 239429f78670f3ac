#include <algorithm>
#include <array>

#include "core/launch.cuh"
#include "ops/attention/cache/op.hpp"
#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/attention/layout.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::attention {
namespace {

constexpr int kMaxThreads = 256;

// One block for each row.
__global__ void __launch_bounds__(kMaxThreads) write_cache(Heads k, Heads v, const int* slots, Cache cache) {
  ptx::allow_next_kernel();
  const int head_chunks = cache.head_size * 2 / kChunkBytes;
  ptx::wait_for_prior_kernels();
  const int slot = slots[blockIdx.x];
  for (int index = threadIdx.x; index < cache.kv_heads * head_chunks; index += blockDim.x) {
    const int head = index / head_chunks;
    const int chunk = index % head_chunks;
    // Loaded before the slot is looked at, so that the three loads overlap.
    const uint4 key = reinterpret_cast<const uint4*>(k.at(blockIdx.x, head))[chunk];
    const uint4 value = reinterpret_cast<const uint4*>(v.at(blockIdx.x, head))[chunk];
    if (!cache.has_slot(slot)) return;
    reinterpret_cast<uint4*>(cache.k.at(slot / cache.page_size, slot % cache.page_size, head))[chunk] = key;
    reinterpret_cast<uint4*>(cache.v.at(slot / cache.page_size, slot % cache.page_size, head))[chunk] = value;
  }
}

// The same for an FP8 cache, in whole warps.
__global__ void __launch_bounds__(kMaxThreads)
    write_fp8_cache(Heads k, Heads v, DType dtype, const int* slots, Cache cache) {
  ptx::allow_next_kernel();
  const int lanes = cache.head_size / kVecSize;
  ptx::wait_for_prior_kernels();

  const int slot = slots[blockIdx.x];
  if (!cache.has_slot(slot)) return;
  for (int index = threadIdx.x; index < round_up(cache.kv_heads * lanes, kWarpLanes); index += blockDim.x) {
    const int head = index / lanes;
    const int column = index % lanes * kVecSize;
    const bool exists = head < cache.kv_heads;
    const auto store = [&](const Heads& heads, const Pages& pages) {
      const RawVec8 raw =
          load_raw<true>(heads.at(blockIdx.x, head), dtype, column, exists ? cache.head_size : 0);
      store_fp8_head(exists ? pages.at(slot / cache.page_size, slot % cache.page_size, head) : nullptr,
                     column, widen(raw, dtype), lanes);
    };
    store(k, cache.k);
    store(v, cache.v);
  }
}

void launch_copy(const CacheWrite& op, const Launch& launch) {
  const Cache cache(op.k_cache, op.v_cache);
  const int chunks = cache.kv_heads * cache.head_size * 2 / kChunkBytes;
  const Grid grid{dim3(op.slots.shape[0]), dim3(std::min(round_up(chunks, 32), kMaxThreads))};
  const int* slots = op.slots.as<const int>();
  if (is_fp8(op.k_cache)) {
    launch_kernel<write_fp8_cache>(grid, launch.stream, Heads(op.k), Heads(op.v), op.k.dtype, slots, cache);
  } else {
    launch_kernel<write_cache>(grid, launch.stream, Heads(op.k), Heads(op.v), slots, cache);
  }
}

}  // namespace

std::span<const Variant<CacheWrite>> cache_write_kernels() {
  static constexpr std::array kVariants{Variant<CacheWrite>{"copy", launch_copy}};
  return kVariants;
}

}  // namespace samebits::attention
