// A sequence's latest rows: those of this call, and before them the ones that its ring has kept. Windows and
// pools read them, so what has left their reach takes no memory. See docs/orders/windows.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/divisor.hpp"
#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "ops/rowwise/by_item.hpp"

namespace samebits {

class OverlapChecker;

// A request's rows are consecutive tokens. A row is padding if its position is negative, if its request does
// not own it, or if that has no ring. Rows start on 16-byte boundaries, and are multiples of 16 bytes.
struct RecentRows {
  TensorView rows;  // [rows, width] f32, bf16 or f16
  // [states, size, width], with position p at p % size. Readers that reach r tokens back allow size - r
  // drafts.
  TensorView rings;
  TensorView qo_indptr;  // [requests + 1] i32
  TensorView positions;  // [rows] i32
  TensorView requests;   // [rows] i32
  TensorView states;     // [requests] i32
};

// Copies each request's last rows to its ring. It comes after all that reads them.
struct KeepRecent {
  static constexpr std::string_view kName = "keep_recent";

  RecentRows recent;  // Its rings are written.
};

namespace attention {

struct Recent {
  struct Place {
    int row = 0;
    int position = -1;
    int earlier = 0;  // Rows of its request in this call.
    int later = 0;
    int state = 0;
  };

  Recent() = default;
  explicit Recent(const RecentRows& op)
      : rows(as_matrix(op.rows)),
        rings(as_head_rows(op.rings)),
        ring_size(Divisor::of(static_cast<int>(op.rings.shape[1]))),
        qo_indptr(op.qo_indptr.as<int>()),
        positions(op.positions.as<int>()),
        request_of_row(op.requests.as<int>()),
        states(op.states.as<int>()),
        requests(static_cast<int>(op.states.shape[0])),
        ring_count(static_cast<int>(op.rings.shape[0])) {}

  // Padding has a negative position.
  [[nodiscard]] SAMEBITS_HD Place place_of(int row) const {
    const int request = request_of_row[row];
    if (request < 0 || request >= requests) return {};
    const int first = qo_indptr[request];
    const int end = qo_indptr[request + 1];
    const int state = states[request];
    if (first < 0 || row < first || row >= end || state < 0 || state >= ring_count) return {};
    return {row, positions[row], row - first, end - 1 - row, state};
  }

  [[nodiscard]] SAMEBITS_HD std::byte* kept(const Place& place, int position) const {
    return rings.row(place.state, ring_size.remainder(position));
  }

  // For a position from 0 to the row's own.
  [[nodiscard]] SAMEBITS_HD const std::byte* at(const Place& place, int position) const {
    const int back = place.position - position;
    return back <= place.earlier ? rows.row(place.row - back) : kept(place, position);
  }

  Matrix rows;
  HeadRows rings;
  Divisor ring_size;
  const int* qo_indptr = nullptr;
  const int* positions = nullptr;
  const int* request_of_row = nullptr;
  const int* states = nullptr;
  int requests = 0;
  int ring_count = 0;
};

struct KeepRule {
  explicit KeepRule(const KeepRecent& op)
      : recent(op.recent),
        rows(recent.rows.rows),
        items(static_cast<int>(recent.rows.columns * size_of(recent.rows.dtype) / sizeof(ByteChunk))) {}

  SAMEBITS_HD void operator()(int row, int chunk) const {
    const Recent::Place place = recent.place_of(row);
    if (place.position >= 0 && place.later < recent.ring_size.value)
      reinterpret_cast<ByteChunk*>(recent.kept(place, place.position))[chunk] =
          recent.rows.row<const ByteChunk>(row)[chunk];
  }

  Recent recent;
  std::int64_t rows;
  int items;
};

// For an op that reads `reach` tokens back. Whether the rings are read or written is left to it.
void check_recent(OverlapChecker& check, const RecentRows& recent, std::int64_t reach);

std::span<const Variant<KeepRecent>> keep_variants();

}  // namespace attention
}  // namespace samebits
