// Where a step's time goes, from CUPTI's trace of the kernels as they run in their graph.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace samebits::bench {

inline constexpr int kProfiledRuns = 2;  // The first warms the tracing up.

// The launches of one kernel with one grid.
struct KernelTime {
  std::string name;
  int launches = 0;
  // Each from the end of the kernel before it to its own: dependent launches overlap, and these add up.
  double us = 0;
};

// Throws InvalidArgument if CUPTI is not at hand.
void require_profiler();

// The longest first. It counts what `step` queues, whether or not it waits for that.
std::vector<KernelTime> profile_kernels(const std::function<void()>& step);

}  // namespace samebits::bench
