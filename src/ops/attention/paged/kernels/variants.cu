// The variants of paged attention: their grids, and the choice among them.
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "core/launch.cuh"
#include "ops/attention/paged/fused.hpp"
#include "ops/attention/paged/kernels/fused_merge.cuh"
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

struct Fusion {
  bool constant_past = false;
  Prologue prologue;
  Epilogue epilogue;
};

// The GPU places a block wherever there is room, so two can share an SM while another idles. Asking for this
// much shared memory keeps a block `Alone`.
constexpr std::size_t kMoreThanHalfAnSm = kMaxSharedBytes / 2;

// Otherwise a second block would have to wait, or could not come anyway.
bool fits_alone(const PagedAttention& op) {
  const Bundling work = bundling<false>(op);
  return work.blocks_per_sm > 1 && work.blocks <= gpu_info(op.q.device.index).sm_count;
}

// If it splits, the sums that it returns are still to be merged.
template <bool Wide, bool Split, bool Alone = false>
Partials attend(const PagedAttention& op, const Fusion& fusion, const Launch& launch) {
  const Call call(op);
  const Bundling work = bundling<Wide>(op);
  Schedule schedule{static_cast<int>(work.bundles),   work.slack,
                    Divisor::of(call.group),          Divisor::of(call.cache.page_size),
                    Divisor::of(call.cache.kv_heads), Split};
  // A narrow block reads its keys just once.
  schedule.eviction = Wide ? eviction_of_keys(Split) : ptx::Eviction::first;
  std::int64_t pieces = 1;
  if (Split) {
    // As many as are resident at once. Their shares follow the live length, not max_kv_length.
    schedule.partials = Partials(call, launch.workspace.data());
    pieces = std::max<std::int64_t>(usable_sms(launch) * (Alone ? 1 : work.blocks_per_sm) / work.blocks, 2);
    pieces = std::min<std::int64_t>(pieces, schedule.partials.segments);
    schedule.pieces = Divisor::of(static_cast<int>(pieces));
  }
  schedule.numerics = launch.numerics;
  schedule.early_tiles = fusion.constant_past ? 2 : 0;
  schedule.prologue = fusion.prologue;
  schedule.epilogue = fusion.epilogue;
  with_cache_shape<Wide>(op.q, op.k_cache, [&]<class Shape>(Shape) {
    constexpr std::size_t kReservedBytes = 1024;  // By the driver, for each block.
    static_assert(Shape::kBlocksPerSm * (sizeof(PagedMemory<Shape>) + kReservedBytes) <=
                      kMaxSharedBytes + kReservedBytes,
                  "the blocks of an SM must fit its shared memory");
    const Ring ring = ring_on<Shape, PagedMemory<Shape>>(op.q.device);
    // Tiles that start early hold two stages until the queries come.
    schedule.stages = fusion.constant_past ? ring.stages : streaming_stages<Shape>(ring);
    launch_kernel<attend_to_pages<Shape>>(
        {dim3(work.blocks, pieces), dim3(Shape::kBlockThreads),
         Alone ? std::max(ring.shared_bytes, kMoreThanHalfAnSm) : ring.shared_bytes},
        launch.stream, call, schedule);
  });
  return schedule.partials;
}

Grid merge_grid(const Call& call) {
  return {dim3(call.rows * call.heads), dim3(call.cache.head_size / kMergedColumns)};
}

template <bool Wide, bool Split, bool Alone = false>
void launch_variant(const PagedAttention& op, const Launch& launch) {
  const Call call(op);
  const Partials partials = attend<Wide, Split, Alone>(op, {}, launch);
  if (Split)
    launch_kernel<merge_partials>(merge_grid(call), launch.stream, call, partials, Divisor::of(call.heads));
}

void launch_in_turn(const FusedAttention& op, const Launch& launch) {
  Launch unforced = launch;
  unforced.variant = {};
  run(op.attention, unforced);
  run_epilogue(op, launch);
}

Prologue prologue_of(const FusedAttention& op) {
  if (!op.new_tokens) return {};
  const auto& [k, v, table, q_norm, k_norm, epsilon] = *op.new_tokens;
  return {as_head_rows(k),
          as_head_rows(v),
          as_matrix(table),
          q_norm ? as_matrix(*q_norm) : Matrix{},
          k_norm ? as_matrix(*k_norm) : Matrix{},
          epsilon};
}

// A block may hold a single head, which must then be whole groups of the quantizer.
bool fuses_epilogue(const FusedAttention& op) { return !op.q || op.attention.q.shape[2] % kFp8Block == 0; }

Epilogue epilogue_of(const FusedAttention& op) {
  Epilogue epilogue;
  if (!fuses_epilogue(op)) return epilogue;
  if (op.gate) {
    const Heads gate(*op.gate);
    epilogue.gate = {.data = gate.data, .row_bytes = gate.head_bytes};
    epilogue.gate_row_bytes = gate.row_bytes;
  }
  if (op.q && op.scale) epilogue.quantized = {as_matrix(*op.q), as_matrix(*op.scale), op.ue8m0};
  return epilogue;
}

void launch_fused_walk(const FusedAttention& op, const Launch& launch) {
  attend<false, false>(op.attention, {op.constant_past, prologue_of(op), epilogue_of(op)}, launch);
  if (!fuses_epilogue(op)) run_epilogue(op, launch);
}

void launch_fused_split(const FusedAttention& op, const Launch& launch) {
  const Call call(op.attention);
  const Partials partials = attend<false, true>(op.attention, {op.constant_past, prologue_of(op)}, launch);
  const auto merge = [&]<class Half>(Half) {
    launch_kernel<merge_with_epilogue<Half>>(merge_grid(call), launch.stream, call, partials,
                                             Divisor::of(call.heads), epilogue_of(op),
                                             call.rows * call.heads <= kMergesPerSm * usable_sms(launch));
  };
  call.out_dtype == DType::bf16 ? merge(Bf16{}) : merge(F16{});
  if (!fuses_epilogue(op)) run_epilogue(op, launch);
}

bool fits_fused(const FusedAttention& op) { return fits_grid<false>(op.attention); }

std::size_t partials_bytes(const PagedAttention& op) { return Partials::bytes(Call(op)); }
std::size_t fused_partials_bytes(const FusedAttention& op) { return partials_bytes(op.attention); }

}  // namespace

std::span<const Variant<PagedAttention>> paged_attention_kernels() {
  static constexpr std::array<Variant<PagedAttention>, 8> kVariants{{
      {"split", launch_variant<false, true>, fits_grid<false>, partials_bytes},
      {"walk", launch_variant<false, false>, fits_grid<false>},
      {"split_alone", launch_variant<false, true, true>, fits_alone, partials_bytes, Sets::hopper},
      {"walk_alone", launch_variant<false, false, true>, fits_alone, nullptr, Sets::hopper},
      {"split_wide", launch_variant<true, true>, fits_grid<true>, partials_bytes},
      {"walk_wide", launch_variant<true, false>, fits_grid<true>},
      {"walk_wgmma", prefill::launch_freely, prefill::supports, nullptr, Sets::hopper, kOrderSince,
       "walk_wide"},
      {"walk_wgmma_turns", prefill::launch_in_turns, prefill::supports, nullptr, Sets::hopper, kOrderSince,
       "walk_wide"},
  }};
  return kVariants;
}

// Wide blocks if a mean request overflows a narrow one. The keys are split only while walking would leave
// room on the GPU, which also bounds the workspace. In the sweep, wgmma wins every wide walk, and taking
// turns pays on short contexts. Narrow blocks are best alone, and two thirds of the SMs then keep DRAM busy.
std::string_view choose_paged_attention(const PagedAttention& op) {
  const Call call(op);
  const bool wide = std::int64_t{call.rows} * call.group > std::int64_t{call.requests} * kWarpQueries;
  const Bundling work = wide ? bundling<true>(op) : bundling<false>(op);
  const bool split = call.max_kv_length > kShortestSegment &&
                     work.blocks < gpu_info(op.q.device.index).sm_count * work.blocks_per_sm;
  if (wide && !split && !is_portable(op.q.device) && prefill::supports(op))
    return call.max_kv_length <= 2048 ? "walk_wgmma_turns" : "walk_wgmma";
  if (wide) return split ? "split_wide" : "walk_wide";
  if (!is_portable(op.q.device) && !is_fp8(op.k_cache) && fits_alone(op)) {
    const int sms = gpu_info(op.q.device.index).sm_count;
    if (!split || 3 * work.blocks > 2 * sms) return "walk_alone";
    if (2 * work.blocks <= sms) return "split_alone";
  }
  return split ? "split" : "walk";
}

}  // namespace samebits::attention

std::span<const samebits::Variant<samebits::FusedAttention>> samebits::fused_attention_kernels() {
  using namespace attention;
  static constexpr std::array<Variant<FusedAttention>, 3> kVariants{{
      {"in_turn", launch_in_turn, [](const FusedAttention& op) { return !op.new_tokens; },
       [](const FusedAttention& op) { return plan(op.attention).workspace_bytes; }},
      {"split", launch_fused_split, fits_fused, fused_partials_bytes},
      {"walk", launch_fused_walk, fits_fused},
  }};
  return kVariants;
}
