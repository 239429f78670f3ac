#include <algorithm>
#include <array>
#include <cmath>

#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/gemm/exl3/op.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "ops/gemm/exl3/trellis.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits::exl3 {
namespace {

using Block = std::array<float, kHadamardSize>;

// A piece of the output, one block wide. Its weights are decoded once for all of its rows.
struct Piece {
  static constexpr std::int64_t kMaxRows = 128;
  using Sums = std::array<float, kMaxRows * kHadamardSize>;

  tensor_core::Rows<F16> xh;
  std::int64_t first_row;
  std::int64_t first_column;
};

// Without its scale.
void hadamard(Block& values) {
#pragma GCC unroll 7
  for (int stride = 1; stride < kHadamardSize; stride *= 2) {
    for (int first = 0; first < kHadamardSize; first += 2 * stride) {
      for (int i = first; i < first + stride; ++i) {
        const float a = values[i];
        const float b = values[i + stride];
        values[i] = a + b;
        values[i + stride] = a - b;
      }
    }
  }
}

// Writes a row of xh, with each k-block sorted by step.
void transform_input(const Exl3Linear& op, const Matrix& x, std::int64_t row, F16* xh) {
  const float scale = hadamard_scale(op.input_exponent);
  for (std::int64_t first = 0; first < x.columns; first += kHadamardSize) {
    Block block;
    for (int i = 0; i < kHadamardSize; ++i) {
      const float value = first + i < x.columns ? load_float(x.row(row), x.dtype, first + i) : 0.0F;
      block[i] = value * widen(op.suh.as<F16>()[first + i]);
    }
    hadamard(block);
    for (int i = 0; i < kHadamardSize; ++i) {
      xh[first + (i - i % kKBlockSize) + place_in_k_block(i % kKBlockSize)] = narrow<F16>(block[i] * scale);
    }
  }
}

// Sets `sums` to tensor-core chains from +0 over [first_k, end_k).
void multiply_segment(const Exl3Linear& op, const Piece& piece, std::int64_t first_k, std::int64_t end_k,
                      Piece::Sums& sums) {
  constexpr std::int64_t kDepth = std::int64_t{4} * kKBlockSize;
  constexpr std::int64_t kColumns = tensor_core::kPanelRows;
  std::array<F16, kColumns * kDepth> panel;
  std::fill_n(sums.begin(), piece.xh.count * kHadamardSize, 0.0F);
  for (std::int64_t k = first_k; k < end_k; k += kDepth) {
    const std::int64_t depth = std::min(kDepth, end_k - k);
    for (std::int64_t column = 0; column < kHadamardSize; column += kColumns) {
      for (std::int64_t k_block = 0; k_block < depth; k_block += kKBlockSize) {
        for (std::int64_t n = 0; n < kColumns; n += kTileSize) {
          decode_k_block(op.trellis, op.codebook, k + k_block, piece.first_column + column + n,
                         &panel[n * kDepth + k_block], kDepth);
        }
      }
      tensor_core::chains<F16>({piece.xh.data + k, piece.xh.count, piece.xh.stride},
                               {panel.data(), kColumns, kDepth}, depth, &sums[column], kHadamardSize);
    }
  }
}

void multiply(const Exl3Linear& op, const Piece& piece, Piece::Sums& total) {
  const std::int64_t depth = op.suh.shape[0];
  const std::int64_t segment =
      std::int64_t{segment_k_blocks(static_cast<int>(depth / kKBlockSize))} * kKBlockSize;
  multiply_segment(op, piece, 0, segment, total);
  Piece::Sums next;
  for (std::int64_t k = segment; k < depth; k += segment) {
    multiply_segment(op, piece, k, std::min(k + segment, depth), next);
    for (std::int64_t i = 0; i < piece.xh.count * kHadamardSize; ++i) total[i] += next[i];
  }
}

SAMEBITS_CPU_CLONES void transform_output(const Exl3Linear& op, const Piece& piece, const Piece::Sums& total,
                                          const Matrix& out, bool adds) {
  const float scale = hadamard_scale(-op.input_exponent);
  const std::int64_t end = std::min(piece.first_column + kHadamardSize, out.columns);
  for (std::int64_t row = 0; row < piece.xh.count; ++row) {
    Block block;
    std::copy_n(&total[row * kHadamardSize], kHadamardSize, block.begin());
    hadamard(block);
    for (std::int64_t n = piece.first_column; n < end; ++n) {
      const float v = block[n - piece.first_column] * scale;
      const float svh = widen(op.svh.as<F16>()[n]);
      const float result = op.bias ? std::fma(v, svh, load_float(op.bias->data, op.bias->dtype, n)) : v * svh;
      std::byte* target = out.row(piece.first_row + row);
      store_float(target, out.dtype, n, adds ? load_float(target, out.dtype, n) + result : result);
    }
  }
}

}  // namespace

void decode_twin(const Exl3Decode& op) {
  const Matrix out = as_matrix(op.out);
  parallel_for(out.rows, kKBlockSize, [&](std::int64_t first, std::int64_t end) {
    std::array<F16, std::size_t{kTileSize} * kKBlockSize> k_block;
    for (std::int64_t row = first; row < end; row += kKBlockSize) {
      for (std::int64_t column = 0; column < out.columns; column += kTileSize) {
        decode_k_block(op.trellis, op.codebook, row, column, k_block.data(), kKBlockSize);
        for (int k = 0; k < kKBlockSize; ++k) {
          for (int n = 0; n < kTileSize; ++n) {
            out.row<F16>(row + k)[column + n] = k_block[n * kKBlockSize + place_in_k_block(k)];
          }
        }
      }
    }
  });
}

void linear_twin(const Exl3Linear& op, bool adds) {
  const Matrix x = as_matrix(op.x);
  const Matrix out = as_matrix(op.out);
  const std::int64_t depth = op.suh.shape[0];
  const Tensor xh(DType::f16, {x.rows, depth});
  parallel_for(x.rows, rows_per_piece(depth), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) transform_input(op, x, row, xh.as<F16>() + row * depth);
  });

  const std::int64_t across = ceil_div(out.columns, kHadamardSize);
  parallel_for(across * ceil_div(out.rows, Piece::kMaxRows), 1, [&](std::int64_t first, std::int64_t end) {
    Piece::Sums total;
    for (std::int64_t index = first; index < end; ++index) {
      const std::int64_t row = index / across * Piece::kMaxRows;
      const Piece piece{.xh = {xh.as<F16>() + row * depth, std::min(Piece::kMaxRows, out.rows - row), depth},
                        .first_row = row,
                        .first_column = index % across * kHadamardSize};
      multiply(op, piece, total);
      transform_output(op, piece, total, out, adds);
    }
  });
}

}  // namespace samebits::exl3
