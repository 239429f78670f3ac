#include "engine/stall_bound.hpp"

#include <algorithm>
#include <ranges>

namespace samebits {

StallBound::StallBound(double seconds, const Costs& costs, const std::list<Sequence>& running)
    : work_(costs.work), limit_(seconds), left_(seconds) {
  for (const Sequence& sequence : running) {
    if (!sequence.is_decoding()) continue;
    decoding_since_ = std::min(decoding_since_, sequence.first_token());
    left_ -= work_.per_row +
             static_cast<double>(sequence.known() * costs.token_bytes) / Work::kCacheBytesPerSecond;
  }
  left_ = std::max(left_, limit_ / 2);  // However slow decoding is, prompts must get on.
}

double StallBound::seconds_for(std::int64_t position, std::int64_t rows) const {
  const auto count = static_cast<double>(rows);
  return count * (work_.per_row + work_.per_pair * (static_cast<double>(position) + count / 2));
}

// Short prompts that were there before any stream began belong to one batch with them, which full steps
// finish soonest.
bool StallBound::applies_to(const Sequence& sequence) const {
  if (limit_ == 0 || decoding_since_ == Sequence::Clock::time_point::max()) return false;
  return has_applied_ || sequence.submitted() > decoding_since_ || seconds_for(0, sequence.known()) > limit_;
}

std::int64_t StallBound::take(const Sequence& sequence, std::int64_t rows) {
  if (sequence.is_decoding()) return rows;
  const auto seconds = [&](std::int64_t count) {
    return seconds_for(sequence.residence.model.cached, count);
  };
  has_applied_ = applies_to(sequence);
  if (!has_applied_ || seconds(rows) <= left_) {
    left_ -= seconds(rows);
    return rows;
  }
  const auto counts = std::views::iota(std::int64_t{1}, rows + 1);
  const auto fits = [&](std::int64_t count) { return seconds(count) <= left_; };
  const std::int64_t too_many = *std::ranges::partition_point(counts, fits);
  left_ = 0;
  return std::max<std::int64_t>(too_many - 1, 1);
}

}  // namespace samebits
