#include <array>

#include "ops/attention/sparse/kernels/list_kernel.cuh"

namespace samebits::sparse {
namespace {

void launch_job(const Job& job, const ListedQueries& op, const Launch& launch) {
  attention::with_cache_shape<false>(
      op.q, op.k_cache, [&]<class Shape>(Shape) { launch_lists<Shape, ResolvedList>(job, {}, launch); });
}

void walk(const SparseAttention& op, const Launch& launch) {
  launch_job(walking_job(op), op.queries, launch);
}

void walk_by_head(const SparseAttention& op, const Launch& launch) {
  Job job = walking_job(op);
  job.eviction = ptx::Eviction::normal;
  job.rows_in_turn = Divisor::of(job.queries.rows());
  launch_job(job, op.queries, launch);
}

void split(const SparseAttention& op, const Launch& launch) {
  launch_split(op, launch, [&](const Job& job) { launch_job(job, op.queries, launch); });
}

void launch_partials(const SparsePartials& op, const Launch& launch) {
  const Output unused(op.queries.q, std::nullopt);
  launch_job({Queries(op.queries), unused, Partials(op.sums, op.first_segment), false}, op.queries, launch);
}

}  // namespace

std::span<const Variant<SparseAttention>> attention_variants() {
  static constexpr std::array<Variant<SparseAttention>, 4> kVariants{
      {{"walk", walk},
       {"split", split, nullptr, split_workspace_bytes},
       {"walk_by_head", walk_by_head},
       {"split_by_segment", split_by_segment, fits_segments, split_workspace_bytes, Sets::hopper,
        attention::kOrderSince, "split"}}};
  return kVariants;
}

std::span<const Variant<SparsePartials>> partials_variants() {
  static constexpr Variant<SparsePartials> kVariant{"split", launch_partials};
  return {&kVariant, 1};
}

// It splits only where that gives each list a second block, which also bounds the workspace.
std::string_view choose_attention(const SparseAttention& op) {
  const Job job = walking_job(op);
  const int blocks_per_sm =
      attention::with_shape<false>(op.queries.q, []<class Shape>(Shape) { return Shape::kBlocksPerSm; });
  const bool has_room = 2 * job.blocks() <= gpu_info(op.out.device.index).sm_count * blocks_per_sm;
  return has_room && job.partials.segments > 1 ? "split" : "walk";
}

}  // namespace samebits::sparse
