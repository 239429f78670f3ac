#include <algorithm>
#include <array>
#include <vector>

#include "core/parallel.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/hyper/op.hpp"
#include "ops/rowwise/norm/order.hpp"

namespace samebits::hyper {
namespace {

constexpr std::int64_t kTileRows = 32;
constexpr std::int64_t kTileColumns = tensor_core::kPanelRows;

template <class Body>
void for_each_row(std::int64_t rows, std::int64_t columns, const Body& body) {
  parallel_for(rows, rows_per_piece(columns), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) body(row);
  });
}

// Calls body(first row, rows, first column) on tiles that cover [rows, columns].
template <class Body>
void for_each_tile(std::int64_t rows, std::int64_t columns, const Body& body) {
  const std::int64_t across = ceil_div(columns, kTileColumns);
  parallel_for(ceil_div(rows, kTileRows) * across, 4, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t tile = first; tile < end; ++tile) {
      const std::int64_t row = tile / across * kTileRows;
      body(row, std::min(kTileRows, rows - row), tile % across * kTileColumns);
    }
  });
}

template <class Half>
tensor_core::Rows<Half> part_of(const Matrix& matrix, std::int64_t row, std::int64_t rows,
                                std::int64_t column) {
  return {matrix.row<Half>(row) + column, rows, matrix.row_bytes / std::int64_t{sizeof(Half)}};
}

SAMEBITS_CPU_CLONES void update_row(const Update& update, std::int64_t row) {
  const bool adds = update.injection.data != nullptr;
  for (int stream = 0; stream < kStreams; ++stream) {
    float* x = update.stream(row, stream);
    const float weight = adds ? update.injection.row<float>(row)[stream] : 0;
    for (int i = 0; i < update.width; ++i) {
      const float y = load_float(update.y.row(row), update.y.dtype, i);
      x[i] = adds ? injected(x[i], weight, y) : narrow<float>(y);
    }
  }
}

SAMEBITS_CPU_CLONES void normalize_row(const Mix& mix, std::int64_t row) {
  for (int stream = 0; stream < kStreams; ++stream) {
    const float* x = mix.update.stream(row, stream);
    const float inverse = inverse_rms(sum_of_squares(x, DType::f32, mix.width), mix.width, mix.epsilon);
    for (int i = 0; i < mix.width; ++i) {
      const float weight = load_float(mix.norm_weight.row(stream), mix.norm_weight.dtype, i);
      store_float(mix.normed.row(row), mix.normed.dtype, stream * mix.width + i,
                  normalized(x[i], inverse, weight));
    }
  }
}

// Columns [first, first + count) of a row. `logits` starts at the first of them, with `pitch` between
// streams.
SAMEBITS_CPU_CLONES void mean_columns(const void* logits, DType dtype, std::int64_t pitch,
                                      const Matrix& normed, const Matrix& out, std::int64_t row,
                                      std::int64_t first, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    float gates[kStreams];
    float values[kStreams];
    for (int stream = 0; stream < kStreams; ++stream) {
      gates[stream] = load_float(logits, dtype, stream * pitch + i);
      values[stream] = load_float(normed.row(row), normed.dtype, stream * out.columns + first + i);
    }
    store_float(out.row(row), out.dtype, first + i, gated_mean(gates, values));
  }
}

void finish_gates(const Gates& gates) {
  for_each_row(gates.low.rows, gates.items(), [&](std::int64_t row) {
    for (int item = 0; item < gates.items(); ++item) gates.finish(row, item);
  });
}

// Adds each stream's chain to the zeros in mix.sums, from column `offset` on.
template <class Half>
void project_down(const Mix& mix, const Matrix& weights, int offset) {
  for_each_tile(mix.rows, weights.rows, [&](std::int64_t row, std::int64_t rows, std::int64_t column) {
    const std::int64_t columns = std::min(kTileColumns, weights.rows - column);
    for (int stream = 0; stream < kStreams; ++stream) {
      const int k = stream * mix.width;
      tensor_core::chains(part_of<Half>(mix.normed, row, rows, k), part_of<Half>(weights, column, columns, k),
                          mix.width, mix.sums_of(row, stream) + offset + column, mix.sums.columns);
    }
  });
}

template <class Half>
void project(const Mix& mix) {
  project_down<Half>(mix, mix.down, 0);
  project_down<Half>(mix, mix.inject, mix.rank);
  finish_gates(mix.gates());
  for_each_tile(mix.rows, mix.width, [&](std::int64_t row, std::int64_t rows, std::int64_t column) {
    constexpr std::int64_t kPitch = kStreams * kTileColumns;
    std::array<float, kTileRows * kPitch> logits{};
    for (std::int64_t stream = 0; stream < kStreams; ++stream) {
      tensor_core::chains(part_of<Half>(mix.low, row, rows, 0),
                          part_of<Half>(mix.up, stream * mix.width + column, kTileColumns, 0), mix.rank,
                          &logits[stream * kTileColumns], kPitch);
    }
    for (std::int64_t i = 0; i < rows; ++i) {
      mean_columns(&logits[i * kPitch], DType::f32, kTileColumns, mix.normed, mix.out, row + i, column,
                   kTileColumns);
    }
  });
}

}  // namespace

void twin(const HyperInject& op) {
  const Update update = update_of(op);
  for_each_row(update.streams.rows, update.streams.columns,
               [&](std::int64_t row) { update_row(update, row); });
}

void twin(const HyperGates& op) { finish_gates(gates_of(op)); }

void twin(const HyperMean& op) {
  const Matrix logits = joined(op.logits);
  const Matrix normed = joined(op.normed);
  const Matrix out = as_matrix(op.out);
  for_each_row(out.rows, logits.columns, [&](std::int64_t row) {
    mean_columns(logits.row(row), logits.dtype, out.columns, normed, out, row, 0, out.columns);
  });
}

void twin(const HyperMix& op) {
  std::vector<std::byte> zeros(workspace_bytes(op));
  WorkspaceCursor workspace(zeros.data());
  const Mix mix = mix_of(op, workspace);
  for_each_row(mix.rows, mix.normed.columns, [&](std::int64_t row) {
    if (op.y) update_row(mix.update, row);
    normalize_row(mix, row);
  });
  op.down.dtype == DType::bf16 ? project<Bf16>(mix) : project<F16>(mix);
}

}  // namespace samebits::hyper
