// Paged attention on wgmma, for head sizes 128 and 256. A block takes queries of one request that read one KV
// head, and walks all their segments.
//
//   warps 8-11: each copies every third or  --> stages of keys   --> warpgroups 0 and 1: the scores of tile t
//   fourth tile, into a stage of its own    --> stages of values --> beside the value sums of tile t - 1
//
// Shared memory: [half of q, at head size 256] [keys] [values] [ones] [non-finite notes] [barriers].
// Barriers: a stage of keys or of values is `full` after its warp's 32 lanes, and `empty` after the 8 math
// warps. Numbered barriers 1 and 2 are the warpgroups' turns, and 3 publishes the shared queries.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <type_traits>

#include "core/launch.cuh"
#include "ops/attention/kernels/tile.cuh"
#include "ops/attention/paged/kernels/prefill_block.cuh"
#include "ops/attention/paged/kernels/prefill_math.cuh"
#include "ops/attention/paged/op.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::attention::prefill {

// A loading warp copies whole tiles by itself, so it can wait for each to land while the others keep memory
// busy. Unlike TMA, cp.async takes any strides and can stop at a request's last token.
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

namespace {

constexpr int kMathRegisters = 232;
constexpr int kLoadingRegisters = 40;
constexpr int kNowhere = std::numeric_limits<int>::max();

template <class Half, int HeadSize>
__device__ __forceinline__ void prepare(Memory<HeadSize>& memory) {
  constexpr int kStages = WgmmaShape<HeadSize>::kStages;
  const unsigned thread = threadIdx.x;
  if (thread < sizeof(memory.ones) / 4) memory.ones[thread] = narrow_pair<Half>(1.0F, 1.0F);
  if (thread < HeadSize) memory.first_non_finite[thread] = kNowhere;
  if (thread < 2 * kStages) {
    ptx::StageBarriers& barriers =
        (thread < kStages ? memory.k_ring : memory.v_ring).stages[thread % kStages];
    barriers.full.init(kWarpSize);
    barriers.empty.init(kMathWarps);
  }
  ptx::publish_to_async_readers();
}

// Writes the block's work on the request, if it has this bundle. `index` is the request's.
template <int HeadSize>
__device__ __forceinline__ bool claim(const Params& p, int index, int bundle, BlockWork& work) {
  constexpr int kQueries = WgmmaShape<HeadSize>::kQueries;
  const Request request = p.call.request(index);
  const std::int64_t first_bundle =
      (std::int64_t{request.first_row} * p.call.group + std::int64_t{index} * p.slack) / kQueries;
  const std::int64_t queries = std::int64_t{request.rows} * p.call.group;
  if (!p.call.rows_in_order(index) || bundle < first_bundle || (bundle - first_bundle) * kQueries >= queries)
    return false;
  const int first = static_cast<int>(bundle - first_bundle) * kQueries;
  const int last = min(first + kQueries, static_cast<int>(queries)) - 1;
  work = {request, first, p.call.keys_up_to(request, p.group.divide(last)),
          p.call.keys_up_to(request, p.group.divide(first))};
  return true;
}

// The block's part of the rows before `first_owned` and from `end_owned` on.
template <int HeadSize>
__device__ __forceinline__ void fill_rows(const Params& p, int bundle, int first_owned, int end_owned,
                                          float value) {
  const Call& call = p.call;
  const int owned = end_owned - first_owned;
#pragma unroll 1
  for (std::int64_t i = bundle; i < call.rows - owned; i += p.bundles) {
#pragma unroll 1
    for (int head = static_cast<int>(threadIdx.x) / kWarpgroupColumns; head < call.group;
         head += kThreads / kWarpgroupColumns) {
      std::byte* out = call.out.at(i < first_owned ? i : i + owned, own_kv_head(call) * call.group + head);
#pragma unroll
      for (int first = 0; first < HeadSize; first += kWarpgroupColumns)
        store_float(out, call.out_dtype, first + threadIdx.x % kWarpgroupColumns, value);
    }
  }
}

// Whether the block has queries. All threads search the requests at once, so this costs one trip to memory.
template <int HeadSize>
__device__ __forceinline__ bool find_work(const Params& p, BlockWork& work) {
  const Call& call = p.call;
  // Later rows take longer, so they start first.
  const int bundle = p.bundles - 1 - static_cast<int>(blockIdx.x / call.cache.kv_heads);
  const int first_owned = call.qo_indptr[0];
  const int end_owned = call.qo_indptr[call.requests];
  bool in_order = true;
  bool claimed = false;
#pragma unroll 1
  for (int index = static_cast<int>(threadIdx.x); index < call.requests; index += kThreads) {
    in_order &= call.rows_in_order(index);
    claimed |= claim<HeadSize>(p, index, bundle, work);
  }
  in_order = __syncthreads_and(in_order) != 0;
  const bool any_owned = in_order && call.requests > 0;
  fill_rows<HeadSize>(p, bundle, any_owned ? first_owned : 0, any_owned ? end_owned : 0,
                      filler(in_order ? kPaddingRow : kInvalidRow));
  return __syncthreads_or(claimed && in_order) != 0;
}

template <class Half, int HeadSize>
__global__ void __launch_bounds__(kThreads, 1) attend_by_warpgroups(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& memory = *reinterpret_cast<Memory<HeadSize>*>(ptx::computed_once(shared_memory));
  // The shuffle tells the compiler that this is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
  ptx::allow_next_kernel();
  prepare<Half>(memory);
  ptx::wait_for_prior_kernels();
  if (!find_work<HeadSize>(p, memory.work)) return;  // Its barriers also publish what was prepared.

  if (warp >= kMathWarps) {
    ptx::shrink_registers<kLoadingRegisters>();
    Loader<Half, HeadSize>(p, memory, warp - kMathWarps).run();
  } else {
    ptx::grow_registers<kMathRegisters>();
    Multiplier<Half, HeadSize>(p, memory, warp / 4).run();
  }
}

int slack(const Call& call) {
  const int queries = block_queries(call.cache.head_size);
  return queries - std::gcd(call.group, queries);
}

std::int64_t bundles(const Call& call) {
  const std::int64_t places =
      std::int64_t{call.rows} * call.group + std::int64_t{call.requests} * slack(call);
  return std::max<std::int64_t>(places / block_queries(call.cache.head_size), 1);
}

template <int HeadSize>
void launch_at_head_size(const Params& p, DType dtype, const Launch& launch) {
  static_assert(sizeof(Memory<HeadSize>) <= kMaxSharedBytes, "the stages must fit in shared memory");
  const Grid grid{dim3(p.bundles * p.call.cache.kv_heads), dim3(kThreads), sizeof(Memory<HeadSize>)};
  if (dtype == DType::bf16) {
    launch_kernel<attend_by_warpgroups<Bf16, HeadSize>>(grid, launch.stream, p);
  } else {
    launch_kernel<attend_by_warpgroups<F16, HeadSize>>(grid, launch.stream, p);
  }
}

void launch_blocks(const PagedAttention& op, const Launch& launch, bool in_turns) {
  const Call call(op);
  const Params p{call,
                 Divisor::of(call.group),
                 Divisor::of(call.cache.page_size),
                 static_cast<int>(bundles(call)),
                 slack(call),
                 in_turns};
  if (call.cache.head_size == 128) {
    launch_at_head_size<128>(p, op.q.dtype, launch);
  } else {
    launch_at_head_size<256>(p, op.q.dtype, launch);
  }
}

}  // namespace

bool supports(const PagedAttention& op) {
  const Call call(op);
  return (call.cache.head_size == 128 || call.cache.head_size == 256) &&
         bundles(call) * call.cache.kv_heads <= std::numeric_limits<int>::max();
}

void launch_freely(const PagedAttention& op, const Launch& launch) { launch_blocks(op, launch, false); }
void launch_in_turns(const PagedAttention& op, const Launch& launch) { launch_blocks(op, launch, true); }

}  // namespace samebits::attention::prefill
