// The indexer's checked calls as twins and kernels see them: their requests, and where those keep their
// blocks in the index cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/divisor.hpp"
#include "core/matrix.hpp"
#include "core/portable.hpp"
#include "core/variant.hpp"
#include "numerics/formats.hpp"
#include "ops/rowwise/rows.hpp"
#include "samebits/indexer.hpp"
#include "samebits/op.hpp"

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

// What the output of a padding or invalid row is filled with.
SAMEBITS_HD float filler(int context) { return context == kPaddingRow ? 0.0F : float_from_bits(kNanF32); }

// A request's valid rows: positions [first, end).
struct NewTokens {
  SAMEBITS_HD NewTokens(const Batch& batch, const Run& request)
      : first(request.context > 0 ? request.context - 1 : 0),
        end(batch.reach(request)),
        row_of_zero(request.first_row - (request.context - 1)) {}

  int first;
  int end;
  int row_of_zero;  // Position p is in row row_of_zero + p.
};

struct PrepareCall {
  explicit PrepareCall(const IndexPrepare& op)
      : batch(op, op.rope_table.shape[0]),
        q(as_head_rows(op.q)),
        q_out(as_head_rows(op.q_out)),
        raw_keys(as_head_rows(op.raw_keys)),
        k(as_matrix(op.k)),
        q_weight(as_matrix(op.q_weight)),
        k_weight(as_matrix(op.k_weight)),
        rope_table(as_matrix(op.rope_table)),
        ring_ids(op.ring_ids.as<int>()),
        ring_size(Divisor::of(static_cast<int>(op.raw_keys.shape[1]))),
        rings(static_cast<int>(op.raw_keys.shape[0])),
        epsilon(op.epsilon) {}

  [[nodiscard]] SAMEBITS_HD bool has_ring(int ring) const { return ring >= 0 && ring < rings; }
  [[nodiscard]] SAMEBITS_HD std::byte* kept_key(int ring, int position) const {
    return raw_keys.row(ring, position - ring_size.divide(position) * ring_size.value);
  }
  // The first of the new tokens that its ring has room for.
  [[nodiscard]] SAMEBITS_HD int first_kept(const NewTokens& tokens) const {
    return tokens.end - tokens.first > ring_size.value ? tokens.end - ring_size.value : tokens.first;
  }
  // Null if it is in a ring that does not exist.
  [[nodiscard]] SAMEBITS_HD const std::byte* raw_key(const NewTokens& tokens, int ring, int position) const {
    if (position >= tokens.first) return k.row(tokens.row_of_zero + position);
    return has_ring(ring) ? kept_key(ring, position) : nullptr;
  }

  Batch batch;
  HeadRows q;
  HeadRows q_out;
  HeadRows raw_keys;
  Matrix k;
  Matrix q_weight;
  Matrix k_weight;
  Matrix rope_table;
  const int* ring_ids;
  Divisor ring_size;
  int rings;
  float epsilon;
};

void prepare_twin(const PrepareCall& call);
std::span<const Variant<IndexPrepare>> prepare_kernels();

// How many blocks a row sees.
SAMEBITS_HD int visible_blocks(int context) {
  return context == kInvalidRow ? kInvalidRow : context / kIndexBlockTokens;
}

// A window of a checked call's rows.
struct ScoreCall {
  // Row 0 of the two outputs belongs to row `first_row` of the op, and they say how many rows are scored.
  template <class Op>
  ScoreCall(const Op& op, const TensorView& score_rows, const TensorView& row_lengths,
            std::int64_t first_row = 0)
      : batch(op, op.max_kv_length),
        q(as_head_rows(op.q)),
        scores(as_matrix(score_rows)),
        lengths(row_lengths.as<int>()) {
    batch.window_first = static_cast<int>(first_row);
    batch.window_end = static_cast<int>(first_row + row_lengths.shape[0]);
  }

  [[nodiscard]] SAMEBITS_HD float* scores_of(int row) const {
    return scores.row<float>(row - batch.window_first);
  }
  [[nodiscard]] SAMEBITS_HD int& length_of(int row) const { return lengths[row - batch.window_first]; }

  Batch batch;
  HeadRows q;
  Matrix scores;
  int* lengths;
};

void scores_twin(const ScoreCall& call);

}  // namespace samebits::indexer
