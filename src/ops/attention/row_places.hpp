// Caches that hold one row for each token, and the ways that ops find their rows in them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/divisor.hpp"
#include "core/matrix.hpp"
#include "numerics/formats.hpp"
#include "ops/attention/layout.hpp"
#include "ops/attention/rope/order.hpp"
#include "ops/attention/token_lists/op.hpp"

namespace samebits {
class OverlapChecker;
}

namespace samebits::attention {

// [pages, page_size, width].
struct TokenRows {
  explicit TokenRows(const TensorView& view)
      : data(view.as<std::byte>()),
        page_bytes(view.strides[0] * static_cast<std::int64_t>(size_of(view.dtype))),
        row_bytes(view.strides[1] * static_cast<std::int64_t>(size_of(view.dtype))),
        page_size(Divisor::of(static_cast<int>(view.shape[1]))),
        slots(static_cast<int>(view.shape[0] * view.shape[1])) {}

  [[nodiscard]] SAMEBITS_HD bool has_slot(int slot) const { return slot >= 0 && slot < slots; }
  [[nodiscard]] SAMEBITS_HD std::byte* at(int slot) const {
    const int page = page_size.divide(slot);
    return data + page * page_bytes + (slot - page * page_size.value) * row_bytes;
  }

  std::byte* data;
  std::int64_t page_bytes;
  std::int64_t row_bytes;
  Divisor page_size;
  int slots;
};

inline sparse::PageLookup lookup_of(const RowPlaces& places, const TensorView& cache) {
  return sparse::PageLookup::of(
      {places.requests, places.kv_indptr, places.kv_indices, cache.shape[1], cache.shape[0]});
}

// RoPE on 64 values, as Rope has it, for the rows of a call that writes to such a cache.
struct RowRotation {
  static constexpr int kPairs = 32;

  Matrix table;
  const int* positions;
  DType dtype;
  bool interleaved;
  bool backwards = false;

  // `out` may be `values`.
  SAMEBITS_HD void turn_pair(std::int64_t row, int pair, const void* values, void* out) const {
    const int first = interleaved ? 2 * pair : pair;
    const int second = first + (interleaved ? 1 : kPairs);
    const int position = positions[row];
    float low = load_float(values, dtype, first);
    float high = load_float(values, dtype, second);
    if (position >= table.rows) {
      low = high = float_from_bits(kNanF32);
    } else if (position >= 0) {
      const float sine = table.row<float>(position)[kPairs + pair];
      rotate_pair(low, high, table.row<float>(position)[pair], backwards ? -sine : sine);
    }
    store_float(out, dtype, first, low);
    store_float(out, dtype, second, high);
  }

  // For twins.
  void turn(std::int64_t row, const void* values, void* out) const {
    for (int pair = 0; pair < kPairs; ++pair) turn_pair(row, pair, values, out);
  }
};

// A vector of i32 that is read.
Argument check_indices(OverlapChecker& check, std::string_view name, const TensorView& view);

// Checks all that TokenRows relies on, but for the dtype and the width.
void check_token_rows(Checker& check, std::string_view name, const TensorView& cache);
void check_places(OverlapChecker& check, const RowPlaces& places, std::int64_t rows);
void check_rotation(OverlapChecker& check, const TensorView& positions, const TensorView& table,
                    std::int64_t rows);

// The same, and the slots that the rows are written to.
void check_new_rows(OverlapChecker& check, const TensorView& positions, const TensorView& table,
                    const TensorView& slots, std::int64_t rows);

}  // namespace samebits::attention
