// An EXL3 linear call as the kernels see it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/matrix.hpp"
#include "ops/gemm/exl3/fused.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "samebits/exl3.hpp"

namespace samebits::exl3 {

struct Codebook {
  bool mul1;
  std::uint32_t multiplier;  // Of 3inst and mcg.
  std::uint32_t addend;

  [[nodiscard]] SAMEBITS_HD bool is_mcg() const { return multiplier == kMcgMultiplier; }

  static Codebook of(Exl3Codebook codebook) {
    const bool mcg = codebook == Exl3Codebook::mcg;
    return {codebook == Exl3Codebook::mul1, mcg ? kMcgMultiplier : kThreeInstMultiplier,
            mcg ? 0 : kThreeInstAddend};
  }
};

struct Weights {
  const std::byte* data;
  std::uint32_t k_block_bytes;  // From a tile to the fourth after it along K.
  int k_blocks;
  int column_tiles;
  int half_bits;  // Twice the width.
  Codebook codebook;

  [[nodiscard]] SAMEBITS_HD int depth() const { return k_blocks * kKBlockSize; }
  [[nodiscard]] SAMEBITS_HD int columns() const { return column_tiles * kTileSize; }
  [[nodiscard]] SAMEBITS_HD int record_bytes() const { return 16 * half_bits; }
};

inline Weights weights_of(const TensorView& trellis, Exl3Codebook codebook) {
  return {.data = trellis.as<const std::byte>(),
          .k_block_bytes = static_cast<std::uint32_t>(trellis.strides[0] * 8),
          .k_blocks = static_cast<int>(trellis.shape[0] * kTileSize / kKBlockSize),
          .column_tiles = static_cast<int>(trellis.shape[1]),
          .half_bits = static_cast<int>(trellis.shape[2] / 8),
          .codebook = Codebook::of(codebook)};
}

// The rows on one side of the product, and the scales of their transform.
struct Side {
  Matrix rows;
  const F16* scales;
  float hadamard_scale;
  bool in_vecs;  // Rows start on 16-byte boundaries and hold whole vectors.
  const void* bias = nullptr;
  DType bias_dtype = DType::f32;
  bool adds = false;  // The output is added to the rows.
};

struct Segments {
  int count;
  int k_blocks;  // In each but the last.

  static Segments of(const Weights& weights) {
    const int k_blocks = segment_k_blocks(weights.k_blocks);
    return {ceil_div(weights.k_blocks, k_blocks), k_blocks};
  }
};

struct Problem {
  Side in;
  Weights weights;
  Segments segments;
  Side out;
  Matrix up;  // If it has data, the input is the activation of in.rows and these.
  Activation activation;

  [[nodiscard]] int rows() const { return static_cast<int>(in.rows.rows); }
  [[nodiscard]] Problem part(std::int64_t first_row, std::int64_t count) const {
    Problem result = *this;
    for (Matrix* matrix : {&result.in.rows, &result.out.rows, &result.up}) {
      if (matrix->data == nullptr) continue;
      matrix->data = matrix->row(first_row);
      matrix->rows = count;
    }
    return result;
  }
};

inline Problem problem_of(const Exl3Linear& op) {
  const auto side = [](const TensorView& rows, const TensorView& scales, int exponent) {
    const Matrix matrix = as_matrix(rows);
    return Side{matrix, scales.as<const F16>(), hadamard_scale(exponent),
                matrix.rows_aligned(16) && matrix.columns % 8 == 0};
  };
  const Weights weights = weights_of(op.trellis, op.codebook);
  Problem problem{side(op.x, op.suh, op.input_exponent), weights, Segments::of(weights),
                  side(op.out, op.svh, -op.input_exponent)};
  if (op.bias) {
    problem.out.bias = op.bias->data;
    problem.out.bias_dtype = op.bias->dtype;
  }
  return problem;
}

inline Problem problem_of(const FusedExl3Linear& op) {
  Problem problem = problem_of(op.linear);
  problem.out.adds = op.adds;
  problem.activation = op.activation;
  if (op.up) problem.up = as_matrix(*op.up);
  problem.in.in_vecs &= problem.up.rows_aligned(16);
  return problem;
}

}  // namespace samebits::exl3
