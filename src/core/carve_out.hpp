#pragma once

#include <cstddef>

namespace samebits {

// Any dynamic shared memory gets a kernel the carve-out of a GEMM, so that the two can share an SM. The price
// is a small L1, and so fewer loads in flight: it is for schedules that serve few rows.
inline constexpr std::size_t kSharedBytesBesideGemm = 16;

}  // namespace samebits
