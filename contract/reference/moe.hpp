#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

namespace samebits::reference {

// One term of a token's output: a route, or the shared expert.
struct WeightedRow {
  double weight;
  const double* values;
};

inline double shared_expert_weight(double gate) { return 1 / (1 + std::exp(-gate)); }

inline double weighted_sum(const std::vector<WeightedRow>& rows, std::size_t column) {
  double sum = 0;
  for (const WeightedRow& row : rows) sum += row.weight * row.values[column];
  return sum;
}

}  // namespace samebits::reference
