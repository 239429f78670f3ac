// Small helpers for code that compiles for both the host and the device.
#pragma once

#ifdef __CUDACC__
#define SAMEBITS_HD __host__ __device__ __forceinline__
#else
#define SAMEBITS_HD inline
#endif

namespace samebits {

inline constexpr bool kHasCuda = SAMEBITS_HAS_CUDA != 0;

template <class T, class U>
SAMEBITS_HD constexpr T ceil_div(T value, U step) {
  return (value + static_cast<T>(step) - 1) / static_cast<T>(step);
}

template <class T, class U>
SAMEBITS_HD constexpr T round_up(T value, U step) {
  return ceil_div(value, step) * static_cast<T>(step);
}

}  // namespace samebits
