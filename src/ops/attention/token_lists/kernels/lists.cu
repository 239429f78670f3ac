#include "ops/attention/token_lists/op.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::sparse {
namespace {

// A slot is three dependent loads away. Bringing the start of a table into L1 before its index is known takes
// a trip to L2 out of that chain. It is a copy that nothing reads: prefetches of one line queue up in L2.
struct WarmStart {
  using Dump = int[2][kWarpLanes];
  Dump& dump;

  __device__ __forceinline__ void operator()(int turn, const int* table, int entries) const {
    constexpr int kEntriesInSector = 8;
    const int entry = static_cast<int>(threadIdx.x) * kEntriesInSector;
    if (threadIdx.x < kWarpLanes && entries > 0)
      ptx::copy_word_async(dump[turn] + threadIdx.x, table + min(entry, entries - 1));
  }
};

template <class Rule>
__global__ void __launch_bounds__(kRowGridThreads) write_lists(const __grid_constant__ Rule rule) {
  __shared__ WarmStart::Dump dump;
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  for_each_item(static_cast<int>(rule.list.columns), [&](int place) {
    rule.write(static_cast<int>(blockIdx.x), place, WarmStart{dump});
    ptx::wait_for_all_copies();
  });
}

template <class Op, class Rule>
std::span<const Variant<Op>> only_variant() {
  static constexpr Variant<Op> kVariant{
      "places", [](const Op& op, const Launch& launch) {
        const Rule rule = Rule::of(op);
        launch_kernel<write_lists<Rule>>(row_grid(rule.list.rows, rule.list.columns), launch.stream, rule);
      }};
  return {&kVariant, 1};
}

}  // namespace

std::span<const Variant<ExpandBlocks>> expansion_variants() {
  return only_variant<ExpandBlocks, Expansion>();
}
std::span<const Variant<ResolveSlots>> resolution_variants() {
  return only_variant<ResolveSlots, Resolution>();
}

}  // namespace samebits::sparse
