// A kernel that starts early could ask for all of its shared memory's worth of weights at once. DRAM would
// take microseconds over them, and every load of the kernels before it would wait in the same queues, even
// those that hit L2. Asked for at DRAM's own rate, they arrive as soon and hold nothing up.
#pragma once

#include <cstddef>
#include <cstdint>

namespace samebits {

struct Pace {
  std::uint32_t step_ns = 0;  // Zero: all at once.

  // For a grid on the current GPU whose resident blocks together ask for `bytes` in each step.
  static Pace of(std::size_t bytes);
};

}  // namespace samebits
