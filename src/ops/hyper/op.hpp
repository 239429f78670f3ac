// Checked calls as twins and kernels take them. An absent operand has null data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "core/workspace.hpp"
#include "ops/hyper/order.hpp"
#include "samebits/hyper_connections.hpp"

namespace samebits::hyper {

// [rows, 4, H] as [rows, 4 H].
inline Matrix joined(const TensorView& streams) {
  TensorView view = streams;
  view.shape = {streams.shape[0], kStreams * streams.shape[2]};
  view.strides = {streams.strides[0], 1};
  return as_matrix(view);
}

inline Matrix matrix_or_none(const std::optional<TensorView>& view) {
  return view ? as_matrix(*view) : Matrix{};
}

struct Update {
  Matrix streams;
  Matrix y;
  Matrix injection;
  int width;

  [[nodiscard]] SAMEBITS_HD float* stream(std::int64_t row, int index) const {
    return streams.row<float>(row) + static_cast<std::ptrdiff_t>(index) * width;
  }
};

inline Update update_of(const HyperInject& op) {
  return {joined(op.streams), as_matrix(op.y), matrix_or_none(op.injection),
          static_cast<int>(op.streams.shape[2])};
}

// A row's items are the R columns of `low`, and then those of `injection`.
struct Gates {
  Matrix down_sums;
  Matrix inject_sums;
  Matrix low;
  Matrix injection;
  int stream_pitch = 0;  // If not zero, each sum still lies in four parts, this many values apart.

  [[nodiscard]] SAMEBITS_HD int rank() const { return static_cast<int>(low.columns); }
  [[nodiscard]] SAMEBITS_HD int items() const { return rank() + static_cast<int>(injection.columns); }

  SAMEBITS_HD void finish(std::int64_t row, int item) const {
    const bool is_low = item < rank();
    const float* at =
        is_low ? down_sums.row<float>(row) + item : inject_sums.row<float>(row) + (item - rank());
    const std::ptrdiff_t pitch = stream_pitch;
    const float sum = pitch == 0 ? at[0] : sum_of_streams({at[0], at[pitch], at[2 * pitch], at[3 * pitch]});
    if (is_low) {
      store_float(low.row(row), low.dtype, item, low_of(sum));
    } else {
      injection.row<float>(row)[item - rank()] = injection_of(sum);
    }
  }
};

inline Gates gates_of(const HyperGates& op) {
  return {as_matrix(op.down_sums), matrix_or_none(op.inject_sums), as_matrix(op.low),
          matrix_or_none(op.injection)};
}

// A stream's sums have room for a whole tensor-core tile of the inject projection.
inline constexpr int kInjectColumns = 8;

struct Mix {
  Update update;
  Matrix norm_weight;
  Matrix down;
  Matrix inject;
  Matrix up;
  Matrix out;
  Matrix next_injection;
  std::int64_t rows;
  int width;
  int rank;
  float epsilon;
  bool constant_weights;

  // In the workspace.
  Matrix normed;          // [rows, 4 H], in the weights' dtype
  Matrix sums;            // [rows, 4 stream_pitch()] f32: each stream's share of down, then of inject
  Matrix low;             // [rows, R], in the weights' dtype
  Matrix kept_injection;  // [rows, 4] f32, for a variant that updates the streams last

  [[nodiscard]] SAMEBITS_HD int stream_pitch() const { return rank + kInjectColumns; }
  [[nodiscard]] SAMEBITS_HD float* sums_of(std::int64_t row, int stream) const {
    return sums.row<float>(row) + static_cast<std::ptrdiff_t>(stream) * stream_pitch();
  }
  [[nodiscard]] Gates gates() const {
    Matrix inject_sums = sums;
    inject_sums.data += rank * sizeof(float);
    return {sums, inject_sums, low, next_injection, stream_pitch()};
  }
};

Mix mix_of(const HyperMix& op, WorkspaceCursor& workspace);
std::size_t workspace_bytes(const HyperMix& op);

// The twins and the kernel variants. All need checked arguments.
void twin(const HyperInject& op);
void twin(const HyperGates& op);
void twin(const HyperMean& op);
void twin(const HyperMix& op);

std::span<const Variant<HyperInject>> inject_kernels();
std::span<const Variant<HyperGates>> gates_kernels();
std::span<const Variant<HyperMean>> mean_kernels();
std::span<const Variant<HyperMix>> mix_kernels();

// For shapes that were not swept.
std::string_view estimate_mix_variant(const HyperMix& op);

}  // namespace samebits::hyper
