// What TopLogprobs writes, for twin and kernel alike, once they have found a row's best tokens and its mass.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/matrix.hpp"
#include "ops/select/sampling/order.hpp"
#include "ops/select/top_logprobs/op.hpp"

namespace samebits::top_logprobs {

using sampling::Key;
inline constexpr Key kNoKey = 0;  // Below every token's.

class Call {
 public:
  explicit Call(const TopLogprobs& op)
      : vocabulary(static_cast<int>(op.logits.shape[1])),
        k(static_cast<int>(op.ids.shape[1])),
        logits_(as_matrix(op.logits)),
        sources_(op.sources.as<std::int32_t>()),
        scored_(op.scored.as<std::int32_t>()),
        scored_logprobs_(op.scored_logprobs.as<float>()),
        ids_(op.ids.as<std::int32_t>()),
        logprobs_(op.logprobs.as<float>()) {}

  // How many of a row's best keys are needed. Masses are relative to the second.
  [[nodiscard]] SAMEBITS_HD int keys() const { return k > 2 ? k : 2; }
  // Null if it does not exist.
  [[nodiscard]] SAMEBITS_HD const float* logits(std::int64_t row) const {
    return sources_[row] >= 0 && sources_[row] < logits_.rows ? logits_.row<float>(sources_[row]) : nullptr;
  }

  // Here and below, `best` holds those keys in descending order, and kNoKey past the row's last.
  static SAMEBITS_HD bool has_distribution(const Key* best) {
    return best[0] != kNoKey && std::fabs(sampling::logit_of(best[0])) < sampling::kInfinity;
  }
  static SAMEBITS_HD sampling::Softmax softmax(const Key* best) {
    return {sampling::logit_of(best[0]),
            best[1] == kNoKey ? -sampling::kInfinity : sampling::logit_of(best[1]), 1};
  }

  // Places 0 to k - 1 are the best tokens', and place k is the scored one's.
  SAMEBITS_HD void write(std::int64_t row, int place, const Key* best, sampling::Mass mass) const {
    int token = -1;
    if (has_distribution(best))
      token = place == k ? scored_[row] : (best[place] == kNoKey ? -1 : sampling::id_of(best[place]));
    const float logprob = token >= 0 && token < vocabulary ? softmax(best).logprob(logits(row)[token], mass)
                                                           : float_from_bits(kNanF32);
    if (place == k) {
      scored_logprobs_[row] = logprob;
    } else {
      ids_[row * k + place] = token;
      logprobs_[row * k + place] = logprob;
    }
  }

  int vocabulary;
  int k;

 private:
  Matrix logits_;
  const std::int32_t* sources_;
  const std::int32_t* scored_;
  float* scored_logprobs_;
  std::int32_t* ids_;
  float* logprobs_;
};

}  // namespace samebits::top_logprobs
