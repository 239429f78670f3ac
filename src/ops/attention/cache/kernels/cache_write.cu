#include <algorithm>
#include <array>

#include "core/launch.cuh"
#include "ops/attention/cache/op.hpp"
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

void launch_copy(const CacheWrite& op, const Launch& launch) {
  const Cache cache(op.k_cache, op.v_cache);
  const int chunks = cache.kv_heads * cache.head_size * 2 / kChunkBytes;
  const Grid grid{dim3(op.slots.shape[0]), dim3(std::min(round_up(chunks, 32), kMaxThreads))};
  launch_kernel<write_cache>(grid, launch.stream, Heads(op.k), Heads(op.v), op.slots.as<const int>(), cache);
}

}  // namespace

std::span<const Variant<CacheWrite>> cache_write_kernels() {
  static constexpr std::array kVariants{Variant<CacheWrite>{"copy", launch_copy}};
  return kVariants;
}

}  // namespace samebits::attention
