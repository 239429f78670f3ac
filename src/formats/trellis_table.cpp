#include "formats/trellis_table.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/gemm/exl3/trellis.hpp"

namespace samebits {
namespace {

constexpr int kStateBits = 16;

// Each code is shifted into the state from below. The codes form a ring, so the last ones start the state.
template <class Out>
void decode_row(const F16* row, std::int64_t bits, std::int64_t width, const float* bias, Out* out) {
  const auto codebook = [](std::uint16_t state) {
    return widen(exl3::decode_state(Exl3Codebook::mul1, state));
  };
  const auto word = [&](std::int64_t bit) -> std::uint32_t {
    return std::bit_cast<std::uint16_t>(row[1 + bit / 16]);
  };
  const auto shifted = [&](std::uint32_t state, std::int64_t i) {
    const std::int64_t first = i * bits;
    const std::uint32_t code =
        (word(first) | word(first + bits - 1) << 16) >> (first % 16) & ((1U << bits) - 1);
    return static_cast<std::uint16_t>(state << bits | code);
  };
  const float scale = widen(row[0]);
  std::uint16_t state = 0;
  for (std::int64_t i = width - kStateBits; i < width; ++i) state = shifted(state, i);
  for (std::int64_t i = 0; i < width; ++i) {
    state = shifted(state, i);
    out[i] = narrow<Out>(codebook(state) * scale + bias[i]);  // The product is exact.
  }
}

NgramTable::Rows as_f16(NgramTable::Rows rows) {
  rows.dtype = DType::f16;
  return rows;
}

}  // namespace

TrellisTable::TrellisTable(NgramScheme scheme, NgramTable::Rows rows, Tensor bias)
    : coded_(std::move(scheme), as_f16(std::move(rows))), bias_(std::move(bias)) {}

void TrellisTable::look_up(const TensorView& contexts, const TensorView& out) const {
  const std::int64_t heads = bias_.view().shape[0];
  const std::int64_t width = bias_.view().shape[1];
  const std::int64_t words = coded_.columns() / heads;
  const std::int64_t bits = (words - 1) * 16 / width;
  const Tensor gathered(DType::f16, {contexts.shape[0], coded_.columns()});
  coded_.look_up(contexts, gathered);

  const Matrix tokens = as_matrix(contexts);
  const Matrix target = as_matrix(out);
  parallel_for(target.rows, 1, [&](std::int64_t first, std::int64_t end) {
    with_float_type(target.dtype, [&]<class Out>(Out) {
      for (std::int64_t token = first; token < end; ++token) {
        if (*tokens.row<std::int32_t>(token) < 0) {
          std::fill_n(target.row<Out>(token), target.columns, Out{});
          continue;
        }
        for (std::int64_t head = 0; head < heads; ++head) {
          decode_row(gathered.as<F16>() + (token * heads + head) * words, bits, width,
                     bias_.as<float>() + head * width, target.row<Out>(token) + head * width);
        }
      }
    });
  });
}

}  // namespace samebits
