// How much prefill one step may take while other sequences decode, by an estimate of its time.
#pragma once

#include <cstdint>
#include <list>

#include "engine/sequence.hpp"
#include "runtime/layout.hpp"

namespace samebits {

class StallBound {
 public:
  struct Costs {
    Work work;
    std::int64_t token_bytes = 0;  // In the cache.
  };

  // Zero `seconds` sets no bound.
  StallBound(double seconds, const Costs& costs, const std::list<Sequence>& running);

  // Whether to admit it.
  [[nodiscard]] bool has_room(const Sequence& sequence) const { return left_ > 0 || !applies_to(sequence); }
  // How many of a running sequence's next `rows` the step takes: at least one.
  std::int64_t take(const Sequence& sequence, std::int64_t rows);

 private:
  [[nodiscard]] double seconds_for(std::int64_t position, std::int64_t rows) const;
  [[nodiscard]] bool applies_to(const Sequence& sequence) const;

  Work work_;
  double limit_;
  double left_;
  // The earliest first token of those that decode, if any does.
  Sequence::Clock::time_point decoding_since_ = Sequence::Clock::time_point::max();
  bool has_applied_ = false;
};

}  // namespace samebits
