// A ring of stages in shared memory that some warps fill and others empty.
#pragma once

#include <cstdint>

#include "ptx/barrier.cuh"

namespace samebits::ptx {

struct StageBarriers {
  Barrier full;
  Barrier empty;
};

// A place in the ring of stages.
struct Stage {
  int index = 0;
  std::uint32_t lap = 0;  // Its parity.

  __device__ __forceinline__ void advance(int stages) {
    if (++index == stages) {
      index = 0;
      lap ^= 1;
    }
  }
};

}  // namespace samebits::ptx
