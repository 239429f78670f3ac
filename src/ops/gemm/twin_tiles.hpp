// How both GEMM twins share out their work and write their results.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/gemm/problem.hpp"

namespace samebits::gemm {

// A piece of the output. Its weights are decoded once for all of its rows.
struct TwinTile {
  static constexpr std::int64_t kRows = 128;
  static constexpr std::int64_t kColumns = tensor_core::kPanelRows;
  using Sums = std::array<float, kRows * kColumns>;

  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t first_column;
  std::int64_t columns;

  void clear(Sums& sums) const { std::fill_n(sums.begin(), rows * kColumns, 0.0F); }

  // Sets `sums` to tensor-core chains from +0 over `length` values of K.
  template <class T>
  void multiply(const Problem& problem, std::int64_t first_k, std::int64_t length, Sums& sums) const {
    const auto operand = [first_k](const Matrix& matrix, std::int64_t first, std::int64_t count) {
      return tensor_core::Rows<T>{matrix.row<const T>(first) + first_k, count,
                                  matrix.row_bytes / std::int64_t{sizeof(T)}};
    };
    clear(sums);
    tensor_core::chains(operand(problem.a, first_row, rows), operand(problem.b, first_column, columns),
                        length, sums.data(), kColumns);
  }

  void store(const Sums& sums, const Output& out) const {
    for (std::int64_t i = 0; i < rows; ++i) {
      for (std::int64_t j = 0; j < columns; ++j) {
        float value = sums[i * kColumns + j];
        if (out.bias != nullptr) value += load_float(out.bias, out.bias_dtype, first_column + j);
        if (out.adds) value += out.matrix.row<float>(first_row + i)[first_column + j];
        store_float(out.matrix.row(first_row + i), out.matrix.dtype, first_column + j, value);
      }
    }
  }
};

// Calls compute(tile, sums) for every tile, in parallel, and stores the sums.
template <class Compute>
void run_twin_tiles(const Problem& problem, const Compute& compute) {
  const Matrix& out = problem.out.matrix;
  const std::int64_t across = ceil_div(out.columns, TwinTile::kColumns);
  parallel_for(across * ceil_div(out.rows, TwinTile::kRows), 1, [&](std::int64_t first, std::int64_t end) {
    TwinTile::Sums sums;
    for (std::int64_t index = first; index < end; ++index) {
      const std::int64_t row = index / across * TwinTile::kRows;
      const std::int64_t column = index % across * TwinTile::kColumns;
      const TwinTile tile{.first_row = row,
                          .rows = std::min(TwinTile::kRows, out.rows - row),
                          .first_column = column,
                          .columns = std::min(TwinTile::kColumns, out.columns - column)};
      compute(tile, sums);
      tile.store(sums, problem.out);
    }
  });
}

}  // namespace samebits::gemm
