// One case of the benchmark, by the method of docs/performance.md.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "bench/cases.hpp"
#include "bench/timer.hpp"

namespace samebits::bench {

struct Measurement {
  std::string family;
  std::string name;
  std::string_view variant;
  Work work;
  std::optional<Timing> timing;  // None if the result was not the twin's.
  std::optional<double> control_us;

  [[nodiscard]] double terabytes_per_second() const { return work.bytes / timing->us / 1e6; }
  [[nodiscard]] double teraflops() const { return work.flops / timing->us / 1e6; }
  [[nodiscard]] double share_of_limit() const { return work.limit_us() / timing->us; }
};

// An empty `variant` leaves the choice to dispatch.
Measurement measure(Timer& timer, const Case& which, const Problem& problem, std::string_view variant);

}  // namespace samebits::bench
