// The steps of AdjustLogits, for twin and kernel alike. See docs/orders/sampling.md.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/matrix.hpp"
#include "ops/select/adjust/op.hpp"
#include "ops/select/sampling/order.hpp"

namespace samebits::adjust {

inline constexpr int kMaskBits = 32;

// Which of a row's items a thread takes: first, first + step, and so on.
struct Share {
  int first = 0;
  int step = 1;
};

// A row takes these steps in order, and each must be complete before the next starts.
class Call {
 public:
  explicit Call(const AdjustLogits& op)
      : logits_(as_matrix(op.logits)),
        masks_(as_matrix(op.masks)),
        out_(as_matrix(op.out)),
        sources_(op.sources.as<std::int32_t>()),
        edit_ranges_(op.edit_ranges.as<std::int32_t>()),
        edit_tokens_(op.edit_tokens.as<std::int32_t>()),
        edit_counts_(op.edit_counts.as<std::int32_t>()),
        edit_biases_(op.edit_biases.as<float>()),
        penalties_(op.penalties.as<float>()),
        mask_rows_(op.mask_rows.as<std::int32_t>()),
        min_p_(op.min_p.as<float>()),
        temperatures_(op.temperatures.as<float>()),
        edits_(op.edit_tokens.elements()),
        vocabulary_(static_cast<int>(out_.columns)) {}

  // Returns whether the other steps apply.
  [[nodiscard]] SAMEBITS_HD bool copy_allowed(std::int64_t row, Share share) const {
    float* __restrict__ out = out_.row<float>(row);
    if (sources_[row] < 0 || sources_[row] >= logits_.rows) {
      for (int token = share.first; token < vocabulary_; token += share.step)
        out[token] = float_from_bits(kNanF32);
      return false;
    }
    const float* __restrict__ logits = logits_.row<float>(sources_[row]);
    const std::uint32_t* __restrict__ mask = mask_of(row);
    for (int token = share.first; token < vocabulary_; token += share.step) {
      const float logit = narrow<float>(logits[token]);
      out[token] = allows(mask, token) ? logit : -sampling::kInfinity;
    }
    return true;
  }

  SAMEBITS_HD void edit(std::int64_t row, Share share) const {
    const float repetition = penalties_[3 * row];
    const float frequency = penalties_[3 * row + 1];
    const float presence = penalties_[3 * row + 2];
    const std::int64_t first = edit_ranges_[2 * row] > 0 ? edit_ranges_[2 * row] : 0;
    const std::int64_t end = edit_ranges_[2 * row + 1] < edits_ ? edit_ranges_[2 * row + 1] : edits_;
    for (std::int64_t index = first + share.first; index < end; index += share.step) {
      const int token = edit_tokens_[index];
      if (token < 0 || token >= vocabulary_ || !allows(mask_of(row), token)) continue;
      const int count = edit_counts_[index];
      float logit = logits_.row<float>(sources_[row])[token] + edit_biases_[index];
      if (count >= 0) logit = logit > 0 ? logit / repetition : logit * repetition;
      if (count > 0) logit = std::fma(-frequency, static_cast<float>(count), logit) - presence;
      out_.row<float>(row)[token] = narrow<float>(logit);
    }
  }

  // The last two steps are only for such a row.
  [[nodiscard]] SAMEBITS_HD bool has_min_p(std::int64_t row) const {
    return min_p_[row] > 0 && temperatures_[row] > 0;
  }

  [[nodiscard]] SAMEBITS_HD Rank best_rank(std::int64_t row, Share share) const {
    const float* out = out_.row<float>(row);
    Rank best = 0;
    for (int token = share.first; token < vocabulary_; token += share.step) {
      const Rank rank = rank_of(out[token]);
      best = rank > best ? rank : best;
    }
    return best;
  }

  // `best` is of the whole row.
  SAMEBITS_HD void drop_unlikely(std::int64_t row, Rank best, Share share) const {
    const double temperature = elementary::detail::clamp(temperatures_[row], 0x1p-64F, 0x1p64F);
    const double octaves = min_p_[row] < 1 ? elementary::detail::log2(static_cast<double>(min_p_[row])) : 0;
    const auto least = static_cast<float>(
        std::fma(temperature * sampling::kLn2, octaves, static_cast<double>(value_of(best))));
    float* out = out_.row<float>(row);
    for (int token = share.first; token < vocabulary_; token += share.step) {
      if (out[token] < least) out[token] = -sampling::kInfinity;
    }
  }

 private:
  [[nodiscard]] SAMEBITS_HD const std::uint32_t* mask_of(std::int64_t row) const {
    const int index = mask_rows_[row];
    return index >= 0 && index < masks_.rows ? masks_.row<std::uint32_t>(index) : nullptr;
  }
  static SAMEBITS_HD bool allows(const std::uint32_t* mask, int token) {
    return mask == nullptr || (mask[token / kMaskBits] >> (token % kMaskBits) & 1) != 0;
  }

  Matrix logits_;
  Matrix masks_;
  Matrix out_;
  const std::int32_t* sources_;
  const std::int32_t* edit_ranges_;
  const std::int32_t* edit_tokens_;
  const std::int32_t* edit_counts_;
  const float* edit_biases_;
  const float* penalties_;
  const std::int32_t* mask_rows_;
  const float* min_p_;
  const float* temperatures_;
  std::int64_t edits_;
  int vocabulary_;
};

}  // namespace samebits::adjust
