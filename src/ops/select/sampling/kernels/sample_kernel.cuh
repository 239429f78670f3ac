// The sampler's kernel. A block or a cluster takes each row, and the row's settings decide on the device
// which passes it makes, so one captured graph serves all settings. See docs/orders/sampling.md.
#pragma once

#include "core/launch.cuh"
#include "ops/select/sampling/kernels/cutoff.cuh"
#include "ops/select/sampling/kernels/sample_passes.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::sampling {

struct BlockMemory {
  BlockGroupMemory group;
  CutoffSearch::Memory search;
  Shortlist shortlist;
};

template <bool Vector, bool Clustered>
__device__ __forceinline__ void sample_as_group(const Call& call, int blocks, BlockMemory& memory) {
  BlockGroup<Clustered> group(memory.group, blocks);
  CutoffSearch search(memory.search);
  if (threadIdx.x == 0) memory.shortlist.count = 0;
  const unsigned row = blockIdx.x / group.blocks();
  Tokens<Vector> tokens{{call.logits.row<float>(row), static_cast<int>(call.logits.columns), group}, {}};
  ptx::wait_for_prior_kernels();

  const Settings asked = call.settings(row);
  const Peak peak = find_peak(group, tokens.row, asked);
  const float best = value_of(peak.best);
  const float second = value_of(peak.second);
  const bool has_distribution = peak.has_nan == 0 && fabsf(best) < kInfinity;
  const bool draws = has_distribution && asked.draws();
  const bool cuts = draws && asked.cuts();
  const bool sums_tempered = draws && !asked.has_top_k() && asked.temperature != 1;
  const float list_from = value_of(peak.list_from);
  const Softmax softmax(best, second, asked.temperature);
  const Totals totals = sum_and_list(group, tokens.row, Softmax(best, second, 1), softmax, best,
                                     {sums_tempered, cuts, list_from}, memory.shortlist);
  // Nothing equals the best of a row that is all NaN.
  int id = totals.best_id < asked.vocabulary ? totals.best_id : 0;
  Kept kept{key_of(kLowestLogit, kLastId), sums_tempered ? totals.tempered : totals.raw};

  if (cuts) {
    bool by_count = asked.has_top_k();
    const auto nucleus = [&] { return Tally::goal_of_mass(softmax.nucleus_mass(kept.mass, asked.top_p)); };
    Tally goal = by_count ? Tally::goal_of_count(asked.top_k) : nucleus();
    if (by_count || totals.listed_mass >= goal.mass) {
      kept.least = key_of(list_from, kLastId);
      if (totals.listed <= Shortlist::kCapacity) {
        gather_shortlist(group, memory.shortlist);
        if (group.block() > 0) return;
        group.go_on_alone();
        tokens.shortlist = {memory.shortlist.keys, totals.listed};
      }
    }
    // Top-k and then top-p, as a loop so that there is one copy of the search.
    while (true) {
      kept = search.find(group, tokens, softmax, kept.least, key_of(best, id), goal);
      if (!by_count || !asked.has_top_p()) break;
      by_count = false;
      goal = nucleus();
    }
    // No block may end while another reads its bins. The draw sees to that too, but not visibly to racecheck.
    if (group.blocks() > 1) group.sync();
  }
  if (draws) id = draw(group, tokens, softmax, asked.noise, kept);
  if (group.block() == 0 && threadIdx.x < 2) {
    call.write(row, static_cast<int>(threadIdx.x), asked,
               {id, has_distribution, best, second, totals.raw, kept});
  }
}

template <bool Vector, bool Clustered>
__global__ void __launch_bounds__(kThreads) sample_rows(const __grid_constant__ Call call, int blocks) {
  __shared__ BlockMemory memory;
  ptx::allow_next_kernel();
  sample_as_group<Vector, Clustered>(call, blocks, memory);
}

template <bool Clustered>
void launch_rows(const Sample& op, int blocks, Stream stream) {
  const Call call(op);
  const Grid grid{.blocks = dim3(call.logits.rows * blocks),
                  .threads = dim3(kThreads),
                  .cluster = static_cast<unsigned>(blocks)};
  if (whole_aligned_vecs(call.logits.columns, call.logits)) {
    launch_kernel<sample_rows<true, Clustered>>(grid, stream, call, blocks);
  } else {
    launch_kernel<sample_rows<false, Clustered>>(grid, stream, call, blocks);
  }
}

extern template void launch_rows<true>(const Sample&, int, Stream);

}  // namespace samebits::sampling
