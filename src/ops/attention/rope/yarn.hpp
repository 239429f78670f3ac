#pragma once

#include <numbers>

#include "numerics/elementary.hpp"

namespace samebits {

// How much YaRN lengthens queries and keys, for a factor of at least 1.
inline double yarn_gain(double factor, double weight) {
  return 1 + 0.1 * weight * (elementary::detail::log2(factor) * std::numbers::ln2);
}

}  // namespace samebits
