// The router's arithmetic and its ordering, for the twin and the kernels alike. See docs/orders/router.md.
#pragma once

#include <cmath>
#include <cstdint>

#include "numerics/elementary.hpp"
#include "numerics/formats.hpp"
#include "numerics/gates.hpp"
#include "numerics/rank.hpp"
#include "ops/moe/router/op.hpp"

namespace samebits::router {

inline constexpr Rank kClosed = 0;  // Below minus infinity: an expert that cannot be chosen.

// From the value of the row's highest rank.
SAMEBITS_HD bool is_valid_row(float largest) { return std::fabs(largest) <= 0x1.fffffep127F; }

// Softmax's is not yet divided by the row's sum.
SAMEBITS_HD float score_of(Scoring scoring, float logit, float largest) {
  if (scoring == Scoring::softmax) return elementary::exp(logit - largest);
  return scoring == Scoring::sigmoid ? elementary::sigmoid(logit) : std::sqrt(elementary::softplus(logit));
}

SAMEBITS_HD Rank biased_rank(Scoring scoring, float score, float row_sum, float bias) {
  return rank_of((scoring == Scoring::softmax ? score / row_sum : score) + bias);
}

// The two highest ranks of a group.
struct GroupBest {
  Rank first = kClosed;
  Rank second = kClosed;

  SAMEBITS_HD void offer(Rank rank) {
    const Rank loser = rank < first ? rank : first;
    first = rank < first ? first : rank;
    second = loser < second ? second : loser;
  }
  [[nodiscard]] SAMEBITS_HD Rank rank(bool biased) const {
    return biased ? rank_of(value_of(first) + value_of(second)) : first;
  }
};

// `row_sum` is 1 where the call needs none.
SAMEBITS_HD float weight_of(const Call& call, float score, float chosen_sum, float row_sum) {
  constexpr float kLeastSum = 1e-20F;  // Scores that all underflow then give zeros.
  return score / (call.renormalize ? chosen_sum + kLeastSum : row_sum) * call.scale;
}

}  // namespace samebits::router
