#include "families/attention/recent_batch.hpp"

#include <algorithm>

#include "families/attention/token_rows.hpp"

namespace samebits::contract {
namespace {

struct Entry {
  int request;
  int place;  // In the window.
  int first;
  int index;  // Of the request's entries.
};

// `each` entries for every request of the window, after a zero if it `counts_up`.
template <class Make>
Operand table(const RecentBatch& batch, const char* name, bool counts_up, int each, Make make) {
  return description(name, std::ssize(batch.firsts) * each + 1, [=](int draw, Window window) {
    std::vector<std::int32_t> list(counts_up ? 1 : 0);
    for (int place = 0; place < window.count / batch.rows_each; ++place) {
      const int request = static_cast<int>(window.first / batch.rows_each) + place;
      const int first = batch.firsts[request];
      for (int i = 0; i < each; ++i)
        list.push_back(make(Entry{request, place, first > 0 && draw > 0 ? first * 2 / 3 : first, i}));
    }
    return list;
  });
}

}  // namespace

std::vector<Operand> RecentBatch::places() const {
  return {table(*this, "positions", false, rows_each,
                [](Entry at) { return at.first < 0 ? -1 : at.first + at.index; }),
          table(*this, "requests", false, rows_each, [](Entry at) { return at.first < 0 ? -1 : at.place; })};
}

std::vector<Operand> RecentBatch::page_tables() const {
  const int pages = ceil_div(std::ranges::max(firsts) + rows_each, TokenPages::kPageSize);
  return {table(*this, "kv_indptr", true, 1, [=](Entry at) { return (at.place + 1) * pages; }),
          table(*this, "kv_indices", false, pages, [](Entry at) {
            return static_cast<int>(1 + random_bits(at.request, at.index) % (TokenPages::kPages - 1));
          })};
}

std::vector<Operand> RecentBatch::recent_rows(DType dtype, std::int64_t width, std::int64_t ring_size) const {
  return {table(*this, "qo_indptr", true, 1, [each = rows_each](Entry at) { return (at.place + 1) * each; }),
          table(*this, "states", false, 1, [](Entry at) { return at.first < 0 ? -1 : at.place; }),
          input("rows", dtype, {rows(), width}).by_row().spaced(8),
          input("rings", dtype, {std::ssize(firsts), ring_size, width}).by_row(0, rows_each).spaced(8)};
}

std::vector<double> RecentBatch::token(const Views& views, std::int64_t row, int position) const {
  const std::int64_t request = row / rows_each;
  const int first = firsts[request];
  if (position >= first) return values_of(views["rows"].slice(0, request * rows_each + position - first, 1));
  return values_of(views["rings"].slice(0, request, 1).slice(1, position % views["rings"].shape[1], 1));
}

RecentRows recent_in(const Views& views) {
  return {views["rows"],      views["rings"],    views["qo_indptr"],
          views["positions"], views["requests"], views["states"]};
}

}  // namespace samebits::contract
