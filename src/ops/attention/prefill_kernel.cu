// Paged attention on wgmma, for head size 128. A block walks all the segments of its queries.
#include <algorithm>
#include <limits>
#include <numeric>
#include <type_traits>

#include "core/launch.cuh"
#include "ops/attention/prefill.hpp"
#include "ops/attention/prefill_loader.cuh"
#include "ops/attention/prefill_math.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::attention::prefill {
namespace {

constexpr int kMathRegisters = 232;
constexpr int kLoadingRegisters = 40;
constexpr int kNowhere = std::numeric_limits<int>::max();
static_assert(sizeof(Memory) <= kMaxSharedBytes);

template <class Half>
__device__ __forceinline__ void prepare(Memory& memory) {
  const unsigned thread = threadIdx.x;
  if (thread < sizeof(memory.ones) / 4) memory.ones[thread] = narrow_pair<Half>(1.0F, 1.0F);
  if (thread < kHeadSize) memory.first_non_finite[thread] = kNowhere;
  if (thread < 2 * kStages) {
    ptx::StageBarriers& barriers =
        (thread < kStages ? memory.k_ring : memory.v_ring).stages[thread % kStages];
    barriers.full.init(kWarpSize);
    barriers.empty.init(kMathWarps);
  }
  ptx::publish_to_async_readers();
}

// Writes the share of the request, if it has this bundle. `index` is the request's.
__device__ __forceinline__ bool claim(const Params& p, int index, int bundle, Share& share) {
  const Request request = p.call.request(index);
  const std::int64_t first_bundle =
      (std::int64_t{request.first_row} * p.call.group + std::int64_t{index} * p.slack) / kQueries;
  const std::int64_t queries = std::int64_t{request.rows} * p.call.group;
  if (!p.call.rows_in_order(index) || bundle < first_bundle || (bundle - first_bundle) * kQueries >= queries)
    return false;
  const int first = static_cast<int>(bundle - first_bundle) * kQueries;
  const int last = min(first + kQueries, static_cast<int>(queries)) - 1;
  share = {request, first, p.call.keys_up_to(request, p.group.divide(last)),
           p.call.keys_up_to(request, p.group.divide(first))};
  return true;
}

// The block's part of the rows before `first_owned` and from `end_owned` on.
__device__ __forceinline__ void fill_rows(const Params& p, int bundle, int first_owned, int end_owned,
                                          float value) {
  const Call& call = p.call;
  const int owned = end_owned - first_owned;
#pragma unroll 1
  for (std::int64_t i = bundle; i < call.rows - owned; i += p.bundles) {
#pragma unroll 1
    for (int head = static_cast<int>(threadIdx.x) / kHeadSize; head < call.group;
         head += kThreads / kHeadSize) {
      store_float(call.out.at(i < first_owned ? i : i + owned, own_kv_head(call) * call.group + head),
                  call.out_dtype, threadIdx.x % kHeadSize, value);
    }
  }
}

// Whether the block has queries. All threads search the requests at once, so this costs one trip to memory.
__device__ __forceinline__ bool find_share(const Params& p, Share& share) {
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
    claimed |= claim(p, index, bundle, share);
  }
  in_order = __syncthreads_and(in_order) != 0;
  const bool any_owned = in_order && call.requests > 0;
  fill_rows(p, bundle, any_owned ? first_owned : 0, any_owned ? end_owned : 0,
            filler(in_order ? kPaddingRow : kInvalidRow));
  return __syncthreads_or(claimed && in_order) != 0;
}

template <class Half>
__global__ void __launch_bounds__(kThreads, 1) attend_by_warpgroups(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  Memory& memory = *reinterpret_cast<Memory*>(ptx::computed_once(shared_memory));
  // The shuffle tells the compiler that this is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
  ptx::allow_next_kernel();
  prepare<Half>(memory);
  ptx::wait_for_prior_kernels();
  if (!find_share(p, memory.share)) return;  // Its barriers also publish what was prepared.

  if (warp >= kMathWarps) {
    ptx::shrink_registers<kLoadingRegisters>();
    Loader<Half>(p, memory, warp - kMathWarps).run();
  } else {
    ptx::grow_registers<kMathRegisters>();
    Multiplier<Half>(p, memory, warp / 4).run();
  }
}

int slack(const Call& call) { return kQueries - std::gcd(call.group, kQueries); }

std::int64_t bundles(const Call& call) {
  return std::max<std::int64_t>(
      (std::int64_t{call.rows} * call.group + std::int64_t{call.requests} * slack(call)) / kQueries, 1);
}

void launch_blocks(const PagedAttention& op, const Launch& launch, bool in_turns) {
  const Call call(op);
  const Params p{call,
                 Divisor::of(call.group),
                 Divisor::of(call.cache.page_size),
                 static_cast<int>(bundles(call)),
                 slack(call),
                 in_turns};
  const Grid grid{dim3(p.bundles * call.cache.kv_heads), dim3(kThreads), sizeof(Memory)};
  if (op.q.dtype == DType::bf16) {
    launch_kernel<attend_by_warpgroups<Bf16>>(grid, launch.stream, p);
  } else {
    launch_kernel<attend_by_warpgroups<F16>>(grid, launch.stream, p);
  }
}

}  // namespace

bool supports(const PagedAttention& op) {
  const Call call(op);
  return call.cache.head_size == kHeadSize &&
         bundles(call) * call.cache.kv_heads <= std::numeric_limits<int>::max();
}

void launch_freely(const PagedAttention& op, const Launch& launch) { launch_blocks(op, launch, false); }
void launch_in_turns(const PagedAttention& op, const Launch& launch) { launch_blocks(op, launch, true); }

}  // namespace samebits::attention::prefill
