// Block FP8: e4m3 values with one f32 scale for each 1x128 activation group or 128x128 weight block.
// Leading axes ("...") are flattened to rows. The last axis must be contiguous; rows may have any even
// spacing.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

inline constexpr std::int64_t kFp8Block = 128;

// How many scales cover `length` values: the last block may be short.
constexpr std::int64_t fp8_blocks(std::int64_t length) { return (length + kFp8Block - 1) / kFp8Block; }

// x is about q * scale.
struct Fp8Quantize {
  static constexpr std::string_view kName = "fp8_quantize";

  TensorView x;        // [..., K] f32, bf16 or f16
  TensorView q;        // [..., K] e4m3, written
  TensorView scale;    // [..., ceil(K / 128)] f32, written
  bool ue8m0 = false;  // Round each scale up to a power of two.
};

struct Fp8QuantizeWeight {
  static constexpr std::string_view kName = "fp8_quantize_weight";

  TensorView weight;  // [N, K] f32, bf16 or f16
  TensorView q;       // [N, K] e4m3, written
  TensorView scale;   // [ceil(N / 128), ceil(K / 128)] f32, written
  bool ue8m0 = false;
};

// out = (a * a_scale) (b * b_scale)^T + bias.
// On a GPU, a workspace is needed only if the rows of `a` or `b` do not start on 16-byte boundaries.
struct Fp8Gemm {
  static constexpr std::string_view kName = "fp8_gemm";

  TensorView a;                    // [..., K] e4m3
  TensorView a_scale;              // [..., ceil(K / 128)] f32
  TensorView b;                    // [N, K] e4m3
  TensorView b_scale;              // [ceil(N / 128), ceil(K / 128)] f32
  TensorView out;                  // [..., N] f32, bf16 or f16, written
  std::optional<TensorView> bias;  // [N] f32, bf16 or f16
  // A promise that no unfinished work on the stream writes `b` or `b_scale`. The kernel then loads them while
  // the kernel before still runs, which is much of the speed at small M.
  bool constant_weights = false;
};

}  // namespace samebits
