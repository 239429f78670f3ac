// The variants of paged attention: their grids, and the choice among them.
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "core/launch.cuh"
#include "ops/attention/paged/kernels/paged_kernel.cuh"
#include "ops/attention/paged/op.hpp"

namespace samebits::attention {
namespace {

struct Bundling {
  int slack;
  std::int64_t bundles;
  std::int64_t blocks;  // For each piece of the keys.
  int blocks_per_sm;
};

template <bool Wide>
Bundling bundling(const PagedAttention& op) {
  const Call call(op);
  return with_shape<Wide>(op.q, [&]<class Shape>(Shape) {
    const int slack = Shape::kQueries - std::gcd(call.group, Shape::kQueries);
    const std::int64_t places = std::int64_t{call.rows} * call.group + std::int64_t{call.requests} * slack;
    const std::int64_t bundles = std::max<std::int64_t>(places / Shape::kQueries, 1);
    return Bundling{slack, bundles, bundles * call.cache.kv_heads, Shape::kBlocksPerSm};
  });
}

template <bool Wide>
bool fits_grid(const PagedAttention& op) {
  return bundling<Wide>(op).blocks <= std::numeric_limits<int>::max();
}

template <bool Wide, bool Split>
void launch_variant(const PagedAttention& op, const Launch& launch) {
  const Call call(op);
  const Bundling work = bundling<Wide>(op);
  Schedule schedule{static_cast<int>(work.bundles),   work.slack,
                    Divisor::of(call.group),          Divisor::of(call.cache.page_size),
                    Divisor::of(call.cache.kv_heads), Split};
  std::int64_t pieces = 1;
  if (Split) {
    // As many as are resident at once. Their shares follow the live length, not max_kv_length.
    schedule.partials = Partials(call, launch.workspace.data());
    pieces = std::max<std::int64_t>(usable_sms(launch) * work.blocks_per_sm / work.blocks, 2);
    pieces = std::min<std::int64_t>(pieces, schedule.partials.segments);
    schedule.pieces = Divisor::of(static_cast<int>(pieces));
  }
  with_shape<Wide>(op.q, [&]<class Shape>(Shape) {
    constexpr std::size_t kReservedBytes = 1024;  // By the driver, for each block.
    static_assert(Shape::kBlocksPerSm * (sizeof(PagedMemory<Shape>) + kReservedBytes) <=
                      kMaxSharedBytes + kReservedBytes,
                  "the blocks of an SM must fit its shared memory");
    const Ring ring = ring_on<Shape, PagedMemory<Shape>>(op.q.device);
    schedule.stages = ring.stages;
    launch_kernel<attend_to_pages<Shape>>(
        {dim3(work.blocks, pieces), dim3(Shape::kBlockThreads), ring.shared_bytes}, launch.stream, call,
        schedule);
  });
  if (Split) {
    launch_kernel<merge_partials>({dim3(call.rows * call.heads), dim3(call.cache.head_size / kMergedColumns)},
                                  launch.stream, call, schedule.partials, Divisor::of(call.heads));
  }
}

std::size_t partials_bytes(const PagedAttention& op) { return Partials::bytes(Call(op)); }

}  // namespace

std::span<const Variant<PagedAttention>> paged_attention_kernels() {
  static constexpr std::array<Variant<PagedAttention>, 6> kVariants{{
      {"split", launch_variant<false, true>, fits_grid<false>, partials_bytes},
      {"walk", launch_variant<false, false>, fits_grid<false>},
      {"split_wide", launch_variant<true, true>, fits_grid<true>, partials_bytes},
      {"walk_wide", launch_variant<true, false>, fits_grid<true>},
      only_in<PagedAttention>(Sets::hopper, {"walk_wgmma", prefill::launch_freely, prefill::supports}),
      only_in<PagedAttention>(Sets::hopper,
                              {"walk_wgmma_turns", prefill::launch_in_turns, prefill::supports}),
  }};
  return kVariants;
}

// Wide blocks if a mean request overflows a narrow one. The keys are split only while walking would leave
// room on the GPU, which also bounds the workspace. In the sweep, wgmma wins every wide walk, and taking
// turns pays on short contexts.
std::string_view choose_paged_attention(const PagedAttention& op) {
  const Call call(op);
  const bool wide = std::int64_t{call.rows} * call.group > std::int64_t{call.requests} * kWarpQueries;
  const Bundling work = wide ? bundling<true>(op) : bundling<false>(op);
  const bool split = call.max_kv_length > kShortestSegment &&
                     work.blocks < gpu_info(op.q.device.index).sm_count * work.blocks_per_sm;
  if (wide && !split && !is_portable(op.q.device) && prefill::supports(op))
    return call.max_kv_length <= 2048 ? "walk_wgmma_turns" : "walk_wgmma";
  if (wide) return split ? "split_wide" : "walk_wide";
  return split ? "split" : "walk";
}

}  // namespace samebits::attention
