// What a schedule may count on, by kernel set.
#pragma once

#include <cstddef>

#include "core/gpu.hpp"
#include "samebits/hardware.hpp"

namespace samebits {

inline constexpr int kHopperCapability = 90;
// For one block on sm_86, sm_89 and sm_12x. sm_80 has more, and shares their schedules.
inline constexpr std::size_t kPortableSharedBytes = std::size_t{99} * 1024;

inline bool is_portable(Device gpu) { return kernel_set(gpu) == KernelSet::portable; }
inline std::size_t max_shared_bytes(Device gpu) {
  return is_portable(gpu) ? kPortableSharedBytes : kMaxSharedBytes;
}

// Whether this build can run on a GPU of this compute capability.
bool has_kernels_for(int capability);

}  // namespace samebits
