// Paged attention on wgmma, for head sizes 128 and 256. In each of its rounds, a block takes a bundle of one
// request's queries that read one KV head, and walks all their segments. The loaders run on into the next.
//
//   warps 8-11: each copies every third or  --> stages of keys   --> warpgroups 0 and 1: the scores of tile t
//   fourth tile, into a stage of its own    --> stages of values --> beside the value sums of tile t - 1
//
// Shared memory: [queries and heads] [keys] [values] [ones] [non-finite notes] [barriers] [the rounds' work].
// Barriers: a stage of keys or of values is `full` after its warp's 32 lanes and any boxes' bytes, and
// `empty` after the 8 math warps. Values that the warp must check come to `landed` first. Numbered barriers 1
// and 2 are the warpgroups' turns, and 3 guards the shared queries.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <optional>
#include <type_traits>

#include "core/launch.cuh"
#include "core/tensor_map.cuh"
#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/attention/kernels/tile.cuh"
#include "ops/attention/paged/kernels/prefill_block.cuh"
#include "ops/attention/paged/kernels/prefill_math.cuh"
#include "ops/attention/paged/op.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/copy_8_async.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::attention::prefill {

// Adds zero times a pair to `found`, which turns NaN unless the pair is finite.
template <class Half>
__device__ __forceinline__ std::uint32_t note_non_finite(std::uint32_t found, std::uint32_t pair) {
  if constexpr (std::is_same_v<Half, Bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(found) : "r"(pair), "r"(0));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(found) : "r"(pair), "r"(0));
  }
  return found;
}

// A loading warp fills a stage of its own, by TMA. Only at a request's end does it take cp.async, which can
// stop at the last token. It waits for those copies, and for values that some queries must not see, while the
// other warps keep memory busy.
template <class Half, int HeadSize, bool Fp8>
class Loader {
 public:
  __device__ Loader(const Params& p, Memory<HeadSize>& memory, int stage)
      : p_(p), memory_(memory), stage_(stage) {}

  __device__ __forceinline__ void run() {
    if (kStages < kLoadingWarps && stage_ >= kStages) return;
    unsigned tile = stage_;
    unsigned first_tile = 0;
    int walk = 0;
#pragma unroll 1
    for (int round = 0; round < p_.rounds.value; ++round) {
      const Work& work = memory_.work[round];
      if (work.kv_head < 0 || work.keys == 0) continue;
      ++walk;
      const unsigned end_tile = first_tile + ceil_div(work.keys, kTileKeys);
#pragma unroll 1
      for (; tile < end_tile; tile += kStages)
        load(work, walk, tile, static_cast<int>(tile - first_tile) * kTileKeys);
      first_tile = end_tile;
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

  [[nodiscard]] __device__ __forceinline__ int locate(const Work& work, int position) const {
    if (position >= (Fp8 ? work.keys : work.request_keys)) return kNoSlot;
    const int index = p_.page_size.divide(position);
    const int page = p_.call.kv_indices[work.request.first_page + index];
    return p_.call.cache.has_page(page) ? position + (page - index) * p_.page_size.value : kNoSlot;
  }

  __device__ __forceinline__ void load(const Work& work, int walk, unsigned tile, int start) {
    const Cache& cache = p_.call.cache;
    const int slot = locate(work, start + lane_ % kRuns * kRunKeys);
    const bool in_boxes =
        !Fp8 &&
        __all_sync(kAllLanes, p_.box_keys > 0 && start + kTileKeys <= work.request_keys && slot != kNoSlot);

    memory_.k_ring.wait_until_empty(tile);
    if (in_boxes) {
      load_boxes(p_.k_map, work.kv_head * static_cast<int>(cache.k.head_bytes), slot, memory_.k[stage_],
                 memory_.k_ring.full(tile));
    } else {
      // NaN keys break exactly the rows that attend to a page outside the cache.
      copy(cache.k, work.kv_head, slot, work.keys - start, ~0U, memory_.k[stage_]);
      ptx::publish_to_async_readers();
      memory_.k_ring.full(tile).arrive();
    }

    const bool is_common =
        (in_boxes ? start + kTileKeys : min(work.keys, start + kTileKeys)) <= work.common_keys;
    memory_.v_ring.wait_until_empty(tile);
    if (in_boxes) {
      load_boxes(p_.v_map, work.kv_head * static_cast<int>(cache.v.head_bytes), slot, memory_.v[stage_],
                 is_common ? memory_.v_ring.full(tile) : memory_.landed[stage_]);
      if (is_common) return;
      memory_.landed[stage_].wait(landed_lap_);
      landed_lap_ ^= 1;
    } else {
      copy(cache.v, work.kv_head, slot, work.keys - start, 0, memory_.v[stage_]);
    }
    if (!is_common && holds_non_finite()) remove_non_finite(walk, start);
    ptx::publish_to_async_readers();
    memory_.v_ring.full(tile).arrive();
  }

  __device__ __forceinline__ void load_boxes(const CUtensorMap& map, int head_offset, int slots,
                                             std::byte* tile, ptx::Barrier& full) const {
#pragma unroll 1
    for (int key = 0; key < kTileKeys; key += p_.box_keys) {
      const int slot = __shfl_sync(kAllLanes, slots, key / kRunKeys);
      if (ptx::elect_one()) {
#pragma unroll
        for (int panel = 0; panel < HeadSize / kPanelColumns; ++panel) {
          ptx::load_box(
              tile + panel * kPanelBytes + key * kRowBytes, map,
              {head_offset + panel * kRowBytes, p_.page_size.remainder(slot), p_.page_size.divide(slot)},
              full);
        }
      }
    }
    full.arrive_expecting(WgmmaShape<HeadSize>::kTileBytes / kWarpSize);
  }

  // Lane r has the first slot of run r. A run without one is filled with `missing`, and in the others keys
  // from `live_keys` on become zeros.
  __device__ __forceinline__ void copy(const Pages& pages, int kv_head, int slots, int live_keys,
                                       std::uint32_t missing, std::byte* tile) const {
    Fp8 ? widen_in(pages, kv_head, slots, live_keys, missing, tile)
        : copy_in(pages, kv_head, slots, live_keys, missing, tile);
  }

  __device__ __forceinline__ void copy_in(const Pages& pages, int kv_head, int slots, int live_keys,
                                          std::uint32_t missing, std::byte* tile) const {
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
          pages.at(page, slot - page * p_.page_size.value + first_key(), kv_head) + chunk() * kChunkBytes;
#pragma unroll
      for (int step = 0; step < kRunKeys; step += kKeysInCopy) {
        const int key = first_key() + step;
        ptx::copy_16_async(place(tile, key), source, key < live_keys ? kChunkBytes : 0);
        source += kKeysInCopy * pages.token_bytes;
      }
    }
    ptx::wait_for_all_copies();
  }

  // The same from an FP8 cache. A lane's codes wait in the row that they are widened into.
  __device__ __forceinline__ void widen_in(const Pages& pages, int kv_head, int slots, int live_keys,
                                           std::uint32_t missing, std::byte* tile) const {
    constexpr int kAtOnce = 2;
    const auto head_at = [&](int slot, int key) {
      return pages.at(p_.page_size.divide(slot), p_.page_size.remainder(slot) + key, kv_head);
    };
    // A lane holds the scales of two keys.
    float scales[kTileKeys / kWarpSize];
#pragma unroll
    for (int i = 0; i < kTileKeys / kWarpSize; ++i) {
      const int key = i * kWarpSize + lane_;
      const int slot = __shfl_sync(kAllLanes, slots, key / kRunKeys);
      scales[i] = slot != kNoSlot && key < live_keys
                      ? *reinterpret_cast<const float*>(head_at(slot, key % kRunKeys) + HeadSize)
                      : 0.0F;
    }
#pragma unroll 1
    for (int first = 0; first < kTileKeys; first += kRunKeys) {
      const int slot = __shfl_sync(kAllLanes, slots, first / kRunKeys);
      if (slot == kNoSlot) continue;
      const std::byte* source = head_at(slot, first_key()) + chunk() * sizeof(uint2);
#pragma unroll
      for (int step = 0; step < kRunKeys; step += kKeysInCopy, source += kKeysInCopy * pages.token_bytes) {
        const int key = first_key() + step;
        ptx::copy_8_async(place(tile + first * kRowBytes, key), source,
                          first + key < live_keys ? sizeof(uint2) : 0);
      }
    }
    ptx::wait_for_all_copies();
#pragma unroll 1
    for (int first = 0; first < kTileKeys; first += kRunKeys, tile += kRunKeys * kRowBytes) {
      if (__shfl_sync(kAllLanes, slots, first / kRunKeys) == kNoSlot) {
#pragma unroll 1
        for (int key = first_key(); key < kRunKeys; key += kKeysInCopy)
          *place(tile, key) = {missing, missing, missing, missing};
        continue;
      }
      const float own = first < kWarpSize ? scales[0] : scales[1];
#pragma unroll
      for (int step = 0; step < kRunKeys; step += kAtOnce * kKeysInCopy) {
        const int keys[kAtOnce] = {first_key() + step, first_key() + step + kKeysInCopy};
        const uint2 codes[kAtOnce] = {*reinterpret_cast<const uint2*>(place(tile, keys[0])),
                                      *reinterpret_cast<const uint2*>(place(tile, keys[1]))};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          *place(tile, keys[i]) = widen_fp8<Half>(codes[i], __shfl_sync(kAllLanes, own, first + keys[i]));
      }
    }
  }

  // For a whole warp.
  [[nodiscard]] __device__ __forceinline__ bool holds_non_finite() const {
    __syncwarp();
    const uint4* chunks = reinterpret_cast<const uint4*>(memory_.v[stage_]) + lane_;
    std::uint32_t found = 0;
#pragma unroll 4
    for (int i = 0; i < WgmmaShape<HeadSize>::kTileBytes / kChunkBytes; i += kWarpSize) {
      const uint4 pairs = chunks[i];
      for (const std::uint32_t pair : {pairs.x, pairs.y, pairs.z, pairs.w})
        found = note_non_finite<Half>(found, pair);
    }
    return __any_sync(kAllLanes, has_non_finite<Half>(found)) != 0;
  }

  // For values that some queries must not see: 0 x inf would be NaN.
  __device__ __forceinline__ void remove_non_finite(int walk, int start) const {
#pragma unroll 1
    for (int key = first_key(); key < kTileKeys; key += kKeysInCopy) {
      uint4* values = place(memory_.v[stage_], key);
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        std::uint16_t& bits = reinterpret_cast<std::uint16_t*>(values)[i];
        if (!has_non_finite<Half>(bits)) continue;
        bits = 0;
        memory_.non_finite.add(walk, chunk() * 8 + i, start + key);
      }
    }
  }

  const Params& p_;
  Memory<HeadSize>& memory_;
  int stage_;
  std::uint32_t landed_lap_ = 0;
  int lane_ = static_cast<int>(threadIdx.x % kWarpSize);
};

namespace {

constexpr int kMathRegisters = 232;
constexpr int kLoadingRegisters = 40;

template <class Half, int HeadSize>
__device__ __forceinline__ void prepare(Memory<HeadSize>& memory) {
  constexpr int kStages = WgmmaShape<HeadSize>::kStages;
  const unsigned thread = threadIdx.x;
  if (thread < sizeof(memory.ones) / 4) memory.ones[thread] = narrow_pair<Half>(1.0F, 1.0F);
  if (thread < HeadSize) {
    for (auto& notes : memory.non_finite.notes) notes[thread] = 0;
  }
  if (thread < NonFiniteNotes<HeadSize>::kWalks) memory.non_finite.noted[thread] = 0;
  if (thread < kMaxRounds) memory.work[thread].kv_head = -1;
  if (thread < 2 * kStages) {
    ptx::StageBarriers& barriers =
        (thread < kStages ? memory.k_ring : memory.v_ring).stages[thread % kStages];
    barriers.full.init(kWarpSize);
    barriers.empty.init(kMathWarps);
    if (thread < kStages) memory.landed[thread].init(kWarpSize);
    ptx::publish_barriers();
  }
  ptx::publish_to_async_readers();
  __syncthreads();
}

// Writes the block's work for a round, if that lies in request `index`. Later rows take longer, so they come
// first, and every other round is dealt backwards, which evens out the blocks' sums.
template <int HeadSize>
__device__ __forceinline__ void claim(const Params& p, int index, int round, Work& work) {
  constexpr int kQueries = WgmmaShape<HeadSize>::kQueries;
  const auto item =
      static_cast<int>(round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x));
  const int bundle = p.bundles - 1 - p.kv_heads.divide(item);
  const Request request = p.call.request(index);
  const std::int64_t first_bundle =
      (std::int64_t{request.first_row} * p.call.group + std::int64_t{index} * p.slack) / kQueries;
  const std::int64_t queries = std::int64_t{request.rows} * p.call.group;
  if (!p.call.rows_in_order(index) || bundle < first_bundle || (bundle - first_bundle) * kQueries >= queries)
    return;
  const int first = static_cast<int>(bundle - first_bundle) * kQueries;
  const int last = min(first + kQueries, static_cast<int>(queries)) - 1;
  work = {request,
          p.kv_heads.remainder(item),
          first,
          p.call.keys_up_to(request, p.group.divide(last)),
          p.call.keys_up_to(request, p.group.divide(first)),
          p.call.keys_up_to(request, request.rows - 1)};
}

// The block's part of the rows before `first_owned` and from `end_owned` on.
template <int HeadSize>
__device__ __forceinline__ void fill_rows(const Call& call, int first_owned, int end_owned, float value) {
  const int owned = end_owned - first_owned;
#pragma unroll 1
  for (std::int64_t i = blockIdx.x; i < call.rows - owned; i += gridDim.x) {
#pragma unroll 1
    for (int head = static_cast<int>(threadIdx.x) / kWarpgroupColumns; head < call.heads;
         head += kThreads / kWarpgroupColumns) {
      std::byte* out = call.out.at(i < first_owned ? i : i + owned, head);
#pragma unroll
      for (int first = 0; first < HeadSize; first += kWarpgroupColumns)
        store_float(out, call.out_dtype, first + threadIdx.x % kWarpgroupColumns, value);
    }
  }
}

// False if the requests are out of order. All threads search them at once, so this costs one trip to memory.
template <int HeadSize>
__device__ __forceinline__ bool find_work(const Params& p, Work* work) {
  const Call& call = p.call;
  const int first_owned = call.qo_indptr[0];
  const int end_owned = call.qo_indptr[call.requests];
  bool in_order = true;
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < call.requests * p.rounds.value; i += kThreads) {
    const int round = p.rounds.remainder(i);
    in_order &= call.rows_in_order(p.rounds.divide(i));
    claim<HeadSize>(p, p.rounds.divide(i), round, work[round]);
  }
  in_order = __syncthreads_and(in_order) != 0;
  const bool any_owned = in_order && call.requests > 0;
  fill_rows<HeadSize>(call, any_owned ? first_owned : 0, any_owned ? end_owned : 0,
                      filler(in_order ? kPaddingRow : kInvalidRow));
  return in_order;
}

template <class Half, int HeadSize, bool Fp8>
__global__ void __launch_bounds__(kThreads, 1) attend_by_warpgroups(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& memory = *reinterpret_cast<Memory<HeadSize>*>(ptx::computed_once(shared_memory));
  // The shuffle tells the compiler that this is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
  ptx::allow_next_kernel();
  if (p.box_keys > 0 && warp >= kMathWarps && ptx::elect_one())
    ptx::prefetch_tensor_map(warp % 2 == 0 ? p.k_map : p.v_map);
  prepare<Half>(memory);
  ptx::wait_for_prior_kernels();
  if (!find_work<HeadSize>(p, memory.work)) return;

  if (warp >= kMathWarps) {
    ptx::shrink_registers<kLoadingRegisters>();
    Loader<Half, HeadSize, Fp8>(p, memory, warp - kMathWarps).run();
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

template <int HeadSize, bool Fp8>
void launch_at_head_size(const Params& p, int blocks, DType dtype, const Launch& launch) {
  static_assert(sizeof(Memory<HeadSize>) <= kMaxSharedBytes, "the stages must fit in shared memory");
  const Grid grid{dim3(blocks), dim3(kThreads), sizeof(Memory<HeadSize>)};
  if (dtype == DType::bf16) {
    launch_kernel<attend_by_warpgroups<Bf16, HeadSize, Fp8>>(grid, launch.stream, p);
  } else {
    launch_kernel<attend_by_warpgroups<F16, HeadSize, Fp8>>(grid, launch.stream, p);
  }
}

// The heads of a token are part of the innermost axis, whatever lies between them.
std::optional<BoxLayout> boxes_of(const Cache& cache, const Pages& pages) {
  const std::int64_t span = (cache.kv_heads - 1) * pages.head_bytes + cache.head_size * 2;
  const auto [least, most] = std::minmax({pages.token_bytes, pages.page_bytes});
  if (cache.pages == 0 || pages.head_bytes < 0 || span > std::numeric_limits<int>::max() || least <= 0 ||
      most >= std::int64_t{1} << 40 || (pages.token_bytes | pages.page_bytes) % kChunkBytes != 0)
    return std::nullopt;
  const auto of = [](std::int64_t size) { return static_cast<std::uint64_t>(size); };
  return BoxLayout{pages.data,
                   {of(span), of(cache.page_size), of(cache.pages)},
                   {of(pages.token_bytes), of(pages.page_bytes)},
                   {kRowBytes, static_cast<std::uint32_t>(std::gcd(cache.page_size, kTileKeys)), 1}};
}

void launch_blocks(const PagedAttention& op, const Launch& launch, bool in_turns) {
  const Call call(op);
  const int items = static_cast<int>(bundles(call)) * call.cache.kv_heads;
  const int sms = usable_sms(launch);
  const int blocks = std::min(items, sms * ceil_div(items, sms * kMaxRounds));
  Params p{.call = call,
           .group = Divisor::of(call.group),
           .page_size = Divisor::of(call.cache.page_size),
           .kv_heads = Divisor::of(call.cache.kv_heads),
           .bundles = static_cast<int>(bundles(call)),
           .slack = slack(call),
           .rounds = Divisor::of(ceil_div(items, blocks)),
           .in_turns = in_turns};
  if (const auto k = boxes_of(call.cache, call.cache.k), v = boxes_of(call.cache, call.cache.v);
      k && v && !is_fp8(op.k_cache)) {
    p.k_map = make_tensor_map(*k);
    p.v_map = make_tensor_map(*v);
    p.box_keys = static_cast<int>(k->box[1]);
  }
  const bool fp8 = is_fp8(op.k_cache);
  if (call.cache.head_size == 128) {
    (fp8 ? launch_at_head_size<128, true> : launch_at_head_size<128, false>)(p, blocks, op.q.dtype, launch);
  } else {
    (fp8 ? launch_at_head_size<256, true> : launch_at_head_size<256, false>)(p, blocks, op.q.dtype, launch);
  }
}

}  // namespace

bool supports(const PagedAttention& op) {
  const Call call(op);
  return (call.cache.head_size == 128 || call.cache.head_size == 256) &&
         std::max<std::int64_t>(bundles(call) * call.cache.kv_heads, call.requests) <=
             std::numeric_limits<int>::max() / (2 * kMaxRounds);
}

void launch_freely(const PagedAttention& op, const Launch& launch) { launch_blocks(op, launch, false); }
void launch_in_turns(const PagedAttention& op, const Launch& launch) { launch_blocks(op, launch, true); }

}  // namespace samebits::attention::prefill
