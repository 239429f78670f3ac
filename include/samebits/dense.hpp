// Unquantized weights. Leading axes ("...") are flattened to rows. The last axis must be contiguous; rows may
// have any even spacing.
#pragma once

#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// out = a b^T + bias.
// On a GPU, a workspace is needed only if the rows of `a` or `b` do not start on 16-byte boundaries.
struct DenseGemm {
  static constexpr std::string_view kName = "dense_gemm";

  TensorView a;                    // [..., K] bf16 or f16
  TensorView b;                    // [N, K], the dtype of a
  TensorView out;                  // [..., N] f32, bf16 or f16, written
  std::optional<TensorView> bias;  // [N] f32, bf16 or f16
  bool constant_weights = false;   // As in Fp8Gemm.
};

// out[:, h] = a[:, h] b[h]^T for each head h, with the bits of DenseGemm. N and K are multiples of 8, and
// every row of the three starts on a 16-byte boundary. Their other strides are free.
struct HeadGemm {
  static constexpr std::string_view kName = "head_gemm";

  TensorView a;    // [rows, heads, K] bf16 or f16
  TensorView b;    // [heads, N, K], the dtype of a
  TensorView out;  // [rows, heads, N] f32 or the dtype of a, written
};

}  // namespace samebits
