#include "ops/attention/row_places.hpp"

#include <limits>

#include "core/overlap_checker.hpp"

namespace samebits::attention {

Argument check_indices(OverlapChecker& check, std::string_view name, const TensorView& view) {
  return check.read(name, view).dtype(DType::i32).rank(1).matrix();
}

void check_token_rows(Checker& check, std::string_view name, const TensorView& cache) {
  check_heads(check, name, cache, 3);
  check.require(cache.shape[1] >= 1 && cache.shape[1] <= kMaxExtent,
                "{}'s page size must be from 1 to 2^30, not {}", name, cache.shape[1]);
  check.require(cache.shape[0] <= std::numeric_limits<int>::max() / cache.shape[1],
                "{} must have fewer than 2^31 slots, not {} pages of {}", name, cache.shape[0],
                cache.shape[1]);
}

void check_places(OverlapChecker& check, const RowPlaces& places, std::int64_t rows) {
  check_indices(check, "positions", places.positions).shape({rows});
  check_indices(check, "requests", places.requests).shape({rows});
  check_indices(check, "kv_indptr", places.kv_indptr);
  check_indices(check, "kv_indices", places.kv_indices);
  check.require(places.kv_indptr.shape[0] >= 1, "kv_indptr must have an entry more than there are requests");
}

void check_new_rows(OverlapChecker& check, const TensorView& positions, const TensorView& table,
                    const TensorView& slots, std::int64_t rows) {
  check_rotation(check, positions, table, rows);
  check_indices(check, "slots", slots).shape({rows});
}

void check_rotation(OverlapChecker& check, const TensorView& positions, const TensorView& table,
                    std::int64_t rows) {
  check_indices(check, "positions", positions).shape({rows});
  check.read("table", table)
      .dtype(DType::f32)
      .rank(2)
      .shape({table.shape[0], 2 * std::int64_t{RowRotation::kPairs}})
      .matrix();
}

}  // namespace samebits::attention
