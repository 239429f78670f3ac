// Bounds on what one step of a fused op hands to the next.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

// The relative bound of RMSNorm at its widest and with a delta, in roundoffs.
inline constexpr double kNormRoundings = 17;

// How far from `step.exact` its values can be once they are narrowed to bf16 or f16.
inline std::vector<double> bound_after_narrowing(const Expectation& step, DType dtype) {
  const double roundoff = dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
  const double least_normal = dtype == DType::bf16 ? 0x1p-126 : 0x1p-14;
  std::vector<double> bound = step.bound;
  for (std::size_t i = 0; i < bound.size(); ++i)
    bound[i] += std::max(std::abs(step.exact[i]) + bound[i], least_normal) * roundoff;
  return bound;
}

}  // namespace samebits::contract
