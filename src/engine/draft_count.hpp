// How many tokens to guess for each sequence. A right guess saves a sequence's share of a step. It costs a
// row, and its share of one of the drafter's passes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/work.hpp"

namespace samebits {

// How often a sequence's guesses were right. Old evidence fades, so one that has stopped guessing tries again
// now and then. A rare try costs more than its estimate, so each one that fails doubles the wait, up to a
// bound.
class Acceptance {
 public:
  // After each step.
  void note(std::int64_t drafted, std::int64_t accepted) {
    if (drafted > 0) failures_ = accepted > 0 ? 0 : std::min(failures_ + 1, kUsualFailures + kMostDoublings);
    const double memory = 1 - std::ldexp(kFading, -std::max(failures_ - kUsualFailures, 0));
    hits_ = hits_ * memory + static_cast<double>(accepted);
    trials_ = trials_ * memory + static_cast<double>(accepted + (accepted < drafted ? 1 : 0));
  }

  // Of a guess, given that those before it are right.
  [[nodiscard]] double chance() const { return (hits_ + kHope) / (trials_ + 1); }

 private:
  static constexpr double kHope = 0.8;
  static constexpr double kFading = 0.02;
  static constexpr int kUsualFailures = 3;
  static constexpr int kMostDoublings = 4;

  int failures_ = 0;  // Steps in a row whose first guess was wrong.
  double hits_ = 0;
  double trials_ = 0;
};

struct DraftCosts {
  // A step with drafts cannot be queued early, so the GPU waits for the host about this long.
  static constexpr double kWaitSeconds = 100e-6;

  Work model;
  Work drafter;              // Of each round of guesses.
  double cache_seconds = 0;  // To read what the step's sequences have cached.
};

// For each sequence of a step, from its chance, up to `most`.
std::vector<std::int64_t> count_drafts(std::span<const double> chances, std::int64_t most,
                                       const DraftCosts& costs);

}  // namespace samebits
