// The kernel of the ops of rowwise/by_item.hpp. Items that are dealt in multiples of 32 fill whole warps.
#pragma once

#include <span>

#include "core/variant.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits {

template <class Rule>
__global__ void __launch_bounds__(kRowGridThreads) apply_rule(const __grid_constant__ Rule rule) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  for_each_item(rule.items, [&](int item) { rule(static_cast<int>(blockIdx.x), item); });
}

template <class Op, class Rule>
std::span<const Variant<Op>> variant_by_item() {
  static constexpr Variant<Op> kVariant{"items", [](const Op& op, const Launch& launch) {
                                          const Rule rule(op);
                                          launch_kernel<apply_rule<Rule>>(row_grid(rule.rows, rule.items),
                                                                          launch.stream, rule);
                                        }};
  return {&kVariant, 1};
}

}  // namespace samebits
