// One case of the benchmark, by the method of docs/performance.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/cases.hpp"
#include "bench/profile.hpp"
#include "bench/timer.hpp"

namespace samebits::bench {

struct ModelFigures {
  std::int64_t tokens = 0;  // Of one step.
  double limit_us = 0;
  std::size_t working_bytes = 0;
  std::size_t other_device_bytes = 0;  // All that is in use on the GPU but the weights and the cache.
  std::size_t peak_host_bytes = 0;
  std::vector<KernelTime> kernels;
  // Of one step on several ranks, for one of them.
  std::int64_t collectives = 0;
  std::int64_t received_bytes = 0;
};

struct Measurement {
  std::string family;
  std::string name;
  std::string_view variant;
  Work work;
  std::optional<Timing> timing;  // None after a failed check.
  std::optional<double> control_us;
  std::optional<ModelFigures> model;  // In place of `work`.
  std::string failure = "its bits are not the twin's";

  [[nodiscard]] double terabytes_per_second() const { return work.bytes / timing->us / 1e6; }
  [[nodiscard]] double teraflops() const { return work.flops / timing->us / 1e6; }
  [[nodiscard]] double share_of_limit() const {
    return (model ? model->limit_us : work.limit_us()) / timing->us;
  }
  [[nodiscard]] double tokens_per_second() const {
    return static_cast<double>(model->tokens) / timing->us * 1e6;
  }
};

// An empty `variant` leaves the choice to dispatch.
Measurement measure(Timer& timer, const Case& which, const Problem& problem, std::string_view variant);

}  // namespace samebits::bench
