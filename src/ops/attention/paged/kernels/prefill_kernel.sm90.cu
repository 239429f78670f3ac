// Paged attention on wgmma, for head sizes 128 and 256. A block walks all the segments of its queries.
#include <algorithm>
#include <limits>
#include <numeric>
#include <type_traits>

#include "core/launch.cuh"
#include "ops/attention/paged/kernels/prefill_loader.cuh"
#include "ops/attention/paged/kernels/prefill_math.cuh"
#include "ops/attention/paged/op.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::attention::prefill {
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
  static_assert(sizeof(Memory<HeadSize>) <= kMaxSharedBytes);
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
