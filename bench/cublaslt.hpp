// cuBLASLt, timed in the same run as a control. It is opened at run time, so the program runs without it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bench/pools.hpp"
#include "bench/timer.hpp"

namespace samebits::bench {

// In FP8 it takes only multiples of this many rows.
inline constexpr std::int64_t kCublasLtFp8Rows = 4;

// Such as "13.1.0". Empty if the library is missing.
std::string cublaslt_version();

// out[M][N] in bf16 from a[M][K] and b[N][K], in bf16 or in e4m3 with block scales: a launcher for each of
// the heuristic's first four algorithms. None if the library is missing, or refuses the shape.
std::vector<Launcher> cublaslt_gemms(Pools& pools, const TensorView& a, const Copies& b, int copies,
                                     const TensorView& out);

}  // namespace samebits::bench
