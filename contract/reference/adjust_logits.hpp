// Biases, penalties and min-p in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace samebits::reference {

struct Penalties {
  double repetition;
  double frequency;
  double presence;
};

inline double penalized(double logit, double bias, bool is_seen, int times_generated, const Penalties& by) {
  logit += bias;
  if (is_seen) logit *= logit > 0 ? 1 / by.repetition : by.repetition;
  return times_generated > 0 ? logit - by.presence - by.frequency * times_generated : logit;
}

// Masks the tokens whose probability is below that share of the largest. A row with NaN stays.
inline void apply_min_p(std::vector<double>& logits, double min_p, double temperature) {
  if (std::ranges::any_of(logits, [](double logit) { return std::isnan(logit); })) return;
  const double best = std::ranges::max(logits);
  for (double& logit : logits) {
    if (std::exp((logit - best) / temperature) < std::min(min_p, 1.0))
      logit = -std::numeric_limits<double>::infinity();
  }
}

}  // namespace samebits::reference
