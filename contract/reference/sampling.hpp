// The greedy choice in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace samebits::reference {

inline std::int32_t greedy_choice(const std::vector<double>& logits) {
  const auto below = [](double left, double right) {
    return std::isnan(left) ? !std::isnan(right) : left < right;
  };
  return static_cast<std::int32_t>(std::max_element(logits.begin(), logits.end(), below) - logits.begin());
}

}  // namespace samebits::reference
