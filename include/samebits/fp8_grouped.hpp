// Block FP8 GEMMs in which each row takes the weights of its group. A row has the bits that Fp8Gemm gives it.
//
// Groups are read on the device only, so a captured graph follows them when they change. Weights and their
// scales may have any even spacing. On a GPU these ops need a small workspace, and the rows of `a` and `b`
// must start on 16-byte boundaries.
#pragma once

#include <cstdint>
#include <string_view>

#include "samebits/fp8.hpp"

namespace samebits {

// The contiguous layout. Any ids are allowed, and groups need no padding; it is fast where a group's rows
// lie together.
struct Fp8GroupedGemm {
  static constexpr std::string_view kName = "fp8_grouped_gemm";

  TensorView a;          // [M, K] e4m3
  TensorView a_scale;    // [M, ceil(K / 128)] f32
  TensorView b;          // [G, N, K] e4m3
  TensorView b_scale;    // [G, ceil(N / 128), ceil(K / 128)] f32
  TensorView group_ids;  // [M] i32. A row whose id is outside [0, G) is not written.
  TensorView out;        // [M, N] f32, bf16 or f16, written
};

// The masked layout: each group has room for M rows, and uses the first few.
struct Fp8MaskedGemm {
  static constexpr std::string_view kName = "fp8_masked_gemm";

  TensorView a;                    // [G, M, K] e4m3
  TensorView a_scale;              // [G, M, ceil(K / 128)] f32
  TensorView b;                    // [G, N, K] e4m3
  TensorView b_scale;              // [G, ceil(N / 128), ceil(K / 128)] f32
  TensorView counts;               // [G] i32, each clamped to [0, M]. The rows after a count are not written.
  TensorView out;                  // [G, M, N] f32, bf16 or f16, written
  std::int64_t expected_rows = 0;  // A typical count, which only guides dispatch. Zero stands for M.
};

}  // namespace samebits
