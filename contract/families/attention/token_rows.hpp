// What the cases of ops on caches of one row a token have in common.
#pragma once

#include <cstdint>
#include <vector>

#include "harness/spec.hpp"
#include "samebits/rope.hpp"
#include "samebits/token_lists.hpp"

namespace samebits::contract {

// Requests of some lengths over a few pages, which they list again and again. Page 0 is to hold poison: it
// follows each request's last page.
struct TokenPages {
  static constexpr std::int64_t kPages = 6;
  static constexpr std::int64_t kPageSize = 48;

  // Of each row's request. Zero makes a row of padding. Neighbours of one length are a prompt's rows.
  std::vector<int> lengths;
  bool has_holes = false;  // Some pages lie outside the cache.

  [[nodiscard]] std::int64_t rows() const { return std::ssize(lengths); }
  // "positions", "requests", "kv_indptr" and "kv_indices".
  [[nodiscard]] std::vector<Operand> operands() const;
};

RowPlaces places_in(const Views& views);
// Or -1.
std::int64_t slot_of(const Views& views, std::int64_t row, std::int64_t token);

inline constexpr RopeConfig kRowRope{.positions = 300, .rotary_size = 64};
inline constexpr std::int64_t kWrittenPageSize = 3;

// "positions", "table" and "slots" of a write in which each row has its own page. Some are padding.
std::vector<Operand> new_rows(std::int64_t rows);
// The rotation of the 64 values from `first` in each run of `width`, for an expectation with a bound.
void rotate_columns(Expectation& x, std::int64_t width, std::int64_t first, bool interleaved,
                    const Views& views);
// `cache`, after those of `rows` that have a slot in it have gone there.
Expectation after_writing(Expectation cache, const Expectation& rows, const Views& views);

template <class Op>
void bake_positions(Op op, Session& session) {
  op.places.positions = session.snapshot(op.places.positions);
  session.run(op);
}

template <class Op>
void rotate_otherwise(Op op, Session& session) {
  op.interleaved = !op.interleaved;
  session.run(op);
}

}  // namespace samebits::contract
