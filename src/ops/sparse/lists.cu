#include "ops/rows/row_grid.cuh"
#include "ops/sparse/lists.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::sparse {
namespace {

template <class Rule>
__global__ void __launch_bounds__(kRowGridThreads) write_lists(const __grid_constant__ Rule rule) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  for_each_item(static_cast<int>(rule.list.columns),
                [&](int place) { rule.write(static_cast<int>(blockIdx.x), place); });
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
