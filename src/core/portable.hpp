// Small helpers for code that compiles for both the host and the device.
#pragma once

#ifdef __CUDACC__
#define SAMEBITS_HD __host__ __device__ __forceinline__
#else
#define SAMEBITS_HD inline
#endif

// Compiles a twin's loop a second time for AVX2 and FMA, chosen at load time. The bits are the same.
#if defined(__x86_64__) && !defined(__CUDACC__) && !defined(__clang__)
#define SAMEBITS_CPU_CLONES __attribute__((flatten, target_clones("arch=x86-64-v3", "default")))
#else
#define SAMEBITS_CPU_CLONES
#endif

namespace samebits {

template <class T, class U>
SAMEBITS_HD constexpr T ceil_div(T value, U step) {
  return (value + static_cast<T>(step) - 1) / static_cast<T>(step);
}

template <class T, class U>
SAMEBITS_HD constexpr T round_up(T value, U step) {
  return ceil_div(value, step) * static_cast<T>(step);
}

}  // namespace samebits
