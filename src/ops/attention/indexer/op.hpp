// The requests of a checked call, and where their blocks lie in the index cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/divisor.hpp"
#include "core/portable.hpp"
#include "ops/rows/rows.hpp"
#include "samebits/indexer.hpp"

namespace samebits::indexer {

// A row's context is the number of tokens up to and including its own, or one of these.
inline constexpr int kPaddingRow = 0;
inline constexpr int kInvalidRow = -1;

// Consecutive rows of one request.
struct Run {
  int request = 0;
  int first_row = 0;
  int rows = 0;
  int first_page = 0;  // The request's place in kv_indices.
  int context = 0;     // Of the first row; each later row has one more. It may be out of range either way.

  [[nodiscard]] SAMEBITS_HD Run part(int skipped, int most) const {
    return {request, first_row + skipped, rows - skipped < most ? rows - skipped : most, first_page,
            context + skipped};
  }
};

struct Batch {
  template <class Op>
  Batch(const Op& op, std::int64_t longest)
      : qo_indptr(op.qo_indptr.template as<int>()),
        kv_indptr(op.kv_indptr.template as<int>()),
        kv_indices(op.kv_indices.template as<int>()),
        kv_last_page_len(op.kv_last_page_len.template as<int>()),
        cache(as_head_rows(op.index_cache)),
        page_blocks(Divisor::of(static_cast<int>(op.index_cache.shape[1]))),
        pages(static_cast<int>(op.index_cache.shape[0])),
        requests(static_cast<int>(op.kv_last_page_len.shape[0])),
        listed_pages(static_cast<int>(op.kv_indices.shape[0])),
        rows(static_cast<int>(op.q.shape[0])),
        max_context(static_cast<int>(longest)),
        window_end(rows) {}

  struct Entry {
    bool in_order;  // No row is computed unless every request's rows are.
    Run run;        // Those of its rows that lie in the window. None unless they are in order.
  };

  [[nodiscard]] SAMEBITS_HD Entry entry(int request) const {
    const int first_row = qo_indptr[request];
    const int end_row = qo_indptr[request + 1];
    const int first_page = kv_indptr[request];
    const int end_page = kv_indptr[request + 1];
    const int last = kv_last_page_len[request];
    const bool in_order = 0 <= first_row && first_row <= end_row && end_row <= rows;
    const int first = first_row > window_first ? first_row : window_first;
    const int end = end_row < window_end ? end_row : window_end;

    const int page_size = page_blocks.value * kIndexBlockTokens;
    const bool has_pages = first_page != end_page;
    const bool valid = 0 <= first_page && first_page <= end_page && end_page <= listed_pages &&
                       (!has_pages || (0 <= last && last <= page_size));
    const std::int64_t tokens = has_pages ? (std::int64_t{end_page} - first_page - 1) * page_size + last : 0;
    const std::int64_t context = tokens - (std::int64_t{end_row} - 1 - first);
    return {in_order,
            {request, first, in_order && first < end ? end - first : 0, first_page,
             valid && context <= max_context ? static_cast<int>(context) : max_context + 1}};
  }

  // For a row counted from the run's first.
  [[nodiscard]] SAMEBITS_HD int context(const Run& run, int row) const {
    const int tokens = run.context + row;
    return tokens > max_context ? kInvalidRow : (tokens > 0 ? tokens : kPaddingRow);
  }

  // The longest context of the run's valid rows. The request has pages for that many tokens.
  [[nodiscard]] SAMEBITS_HD int reach(const Run& run) const {
    const int tokens = run.context + run.rows - 1;
    if (run.rows == 0 || run.context > max_context || tokens < 0) return 0;
    return tokens < max_context ? tokens : max_context;
  }

  // For a block that starts within reach(run).
  [[nodiscard]] SAMEBITS_HD int page_of(const Run& run, int block) const {
    return kv_indices[run.first_page + page_blocks.divide(block)];
  }
  [[nodiscard]] SAMEBITS_HD bool has_page(int page) const { return page >= 0 && page < pages; }
  [[nodiscard]] SAMEBITS_HD std::byte* key(int page, int block) const {
    return cache.row(page, block - page_blocks.divide(block) * page_blocks.value);
  }

  const int* qo_indptr;
  const int* kv_indptr;
  const int* kv_indices;
  const int* kv_last_page_len;
  HeadRows cache;
  Divisor page_blocks;
  int pages;
  int requests;
  int listed_pages;
  int rows;
  int max_context;
  // Only these rows are computed.
  int window_first = 0;
  int window_end;
};

// The window's rows as a twin walks them.
struct RowGroups {
  std::vector<Run> runs;
  int unowned_context = kPaddingRow;  // Of the rows in no run.

  [[nodiscard]] bool owns(int row) const {
    return !runs.empty() && row >= runs.front().first_row && row < runs.back().first_row + runs.back().rows;
  }
};

// Cuts each request's rows into runs of at most `most`.
RowGroups group_rows(const Batch& batch, int most);

}  // namespace samebits::indexer
