#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "ops/attention/row_places.hpp"
#include "ops/rowwise/by_item.hpp"

namespace samebits {

// Copies rows of a paged cache that ranks divide. Of each page, rank r owns the rows r, r + ranks and so on.
// Or, `by_pages`, it owns the pages r, r + ranks and so on. An entry that names no row is a hole.
struct LendRows {
  static constexpr std::string_view kName = "lend_rows";

  enum class Step : std::uint8_t {
    keep,     // From `whole` to `own`: the entries that this rank owns.
    lend,     // From `own` to `lent`, with zeros for holes and for the other ranks' rows.
    collect,  // From `lent` to `whole`. Entries that name one row must be equal.
  };

  Step step = Step::keep;
  TensorView whole;  // [pages, page_size, width] of any dtype, in rows of a multiple of 16 bytes
  TensorView own;    // [pages, page_size / ranks rounded up, width], or by pages, with those divided
  RowPlaces places;
  // [rows, any] i32: the entries, row by row. Without it, they are all rows of the requests' pages, in turn.
  std::optional<TensorView> tokens;
  std::optional<TensorView>
      lent;  // [count, width]: the entries from `first` on. `keep` takes all of `tokens`.
  std::int64_t first = 0;
  int ranks = 1;
  int rank = 0;
  bool by_pages = false;
};

namespace attention {

struct LendRule {
  explicit LendRule(const LendRows& op);

  // Or -1 for a hole.
  [[nodiscard]] SAMEBITS_HD int slot_at(int entry) const {
    if (tokens.columns > 0) {
      const int row = listed.divide(entry);
      return lookup.slot_of(lookup.pages_of(row), tokens.row<const int>(row)[listed.remainder(entry)]);
    }
    const int start = lookup.kv_indptr[0];
    const int end = lookup.kv_indptr[lookup.requests];
    return start < 0 || end < start || end > lookup.listed_pages
               ? -1
               : lookup.slot_of({start, end - start}, entry);
  }

  // Null unless it is this rank's.
  [[nodiscard]] SAMEBITS_HD ByteChunk* owned(int slot) const {
    if (slot < 0) return nullptr;
    int page = whole.page_size.divide(slot);
    int in_page = whole.page_size.remainder(slot);
    int& dealt = by_pages ? page : in_page;
    if (ranks.remainder(dealt) != rank) return nullptr;
    dealt = ranks.divide(dealt);
    return reinterpret_cast<ByteChunk*>(own.at(page * own.page_size.value + in_page));
  }

  SAMEBITS_HD void operator()(int row, int chunk) const {
    const int slot = slot_at(first + row);
    ByteChunk* kept = owned(slot);
    if (step == LendRows::Step::lend) {
      lent.row<ByteChunk>(row)[chunk] = kept != nullptr ? kept[chunk] : ByteChunk{};
    } else if (step == LendRows::Step::keep) {
      if (kept != nullptr) kept[chunk] = reinterpret_cast<const ByteChunk*>(whole.at(slot))[chunk];
    } else if (slot >= 0) {
      reinterpret_cast<ByteChunk*>(whole.at(slot))[chunk] = lent.row<const ByteChunk>(row)[chunk];
    }
  }

  LendRows::Step step;
  TokenRows whole;
  TokenRows own;
  sparse::PageLookup lookup;
  Matrix tokens;
  Divisor listed;  // The columns of that.
  Matrix lent;
  int first;
  Divisor ranks;
  int rank;
  bool by_pages;
  std::int64_t rows;
  int items;
};

std::span<const Variant<LendRows>> lend_variants();

}  // namespace attention
}  // namespace samebits
