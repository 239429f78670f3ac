// The rules of ExpandBlocks and ResolveSlots, shared by their twins and kernels. Each is a function of a row
// and a place in its list.
#pragma once

#include <cstdint>
#include <span>

#include "core/divisor.hpp"
#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "samebits/token_lists.hpp"

namespace samebits::sparse {

struct ExpectNothing {
  SAMEBITS_HD void operator()(int /*turn*/, const int* /*table*/, int /*entries*/) const {}
};

struct PageLookup {
  const int* request_of_row = nullptr;  // Null: there is no table.
  const int* kv_indptr = nullptr;
  const int* kv_indices = nullptr;
  int requests = 0;
  int listed_pages = 0;
  int pages = 0;
  Divisor page_size;

  static PageLookup of(const PageTable& table) {
    return {table.requests.as<int>(),
            table.kv_indptr.as<int>(),
            table.kv_indices.as<int>(),
            static_cast<int>(table.kv_indptr.shape[0] - 1),
            static_cast<int>(table.kv_indices.shape[0]),
            static_cast<int>(table.pages),
            Divisor::of(static_cast<int>(table.page_size))};
  }

  // A range of kv_indices.
  struct Pages {
    int first = 0;
    int count = 0;
  };

  // expect(turn, table, entries) hears of each of the two tables before its index is known.
  template <class Expect = ExpectNothing>
  [[nodiscard]] SAMEBITS_HD Pages pages_of(int row, const Expect& expect = {}) const {
    const int request = request_of_row[row];
    expect(0, kv_indptr, requests + 1);
    if (request < 0 || request >= requests) return {};
    const int first = kv_indptr[request];
    const int end = kv_indptr[request + 1];
    if (first < 0 || first > end || end > listed_pages) return {};
    expect(1, kv_indices + first, end - first);
    return {first, end - first};
  }

  [[nodiscard]] SAMEBITS_HD int slot_of(Pages own, int token) const {
    if (token < 0) return -1;
    const int index = page_size.divide(token);
    if (index >= own.count) return -1;
    const int page = kv_indices[own.first + index];
    return page >= 0 && page < pages ? page * page_size.value + (token - index * page_size.value) : -1;
  }

  // Replaces tokens with their slots. No branch keeps the loads from overlapping.
  template <int Count>
  SAMEBITS_HD void resolve(Pages own, int (&tokens)[Count]) const {
    int found[Count];
    for (int i = 0; i < Count; ++i) {
      const int index = page_size.divide(tokens[i] < 0 ? 0 : tokens[i]);
      found[i] = tokens[i] >= 0 && index < own.count ? kv_indices[own.first + index] : -1;
    }
    for (int i = 0; i < Count; ++i)
      tokens[i] = found[i] >= 0 && found[i] < pages
                      ? found[i] * page_size.value + page_size.remainder(tokens[i])
                      : -1;
  }
};

struct Resolution {
  Matrix tokens;
  Matrix list;
  PageLookup table;

  static Resolution of(const ResolveSlots& op) {
    return {as_matrix(op.tokens), as_matrix(op.slots), PageLookup::of(op.table)};
  }

  template <class Expect = ExpectNothing>
  SAMEBITS_HD void write(int row, int place, const Expect& expect = {}) const {
    const int token = tokens.row<const int>(row)[place];
    list.row<int>(row)[place] = table.slot_of(table.pages_of(row, expect), token);
  }
};

struct Expansion {
  Matrix blocks;
  Matrix list;
  const int* positions;
  int* counts;
  Divisor ratio;
  PageLookup table;

  static Expansion of(const ExpandBlocks& op) {
    return {as_matrix(op.blocks),
            as_matrix(op.list),
            op.positions.as<int>(),
            op.counts ? op.counts->as<int>() : nullptr,
            Divisor::of(static_cast<int>(op.ratio)),
            op.table ? PageLookup::of(*op.table) : PageLookup{}};
  }

  template <class Expect = ExpectNothing>
  SAMEBITS_HD void write(int row, int place, const Expect& expect = {}) const {
    // The loads come first, so that none waits for another that it does not need.
    const int turn = ratio.divide(place);
    const int block = turn < blocks.columns ? blocks.row<const int>(row)[turn] : -1;
    const int position = positions[row];
    const PageLookup::Pages own =
        table.request_of_row != nullptr ? table.pages_of(row, expect) : PageLookup::Pages{};

    // Unsigned, as position + 1 may be 2^31.
    const unsigned seen = position < 0 ? 0 : static_cast<unsigned>(position) + 1;
    const unsigned before = position < 0 ? 0 : ratio.divide(position);
    const unsigned visible =
        seen - before * ratio.value == static_cast<unsigned>(ratio.value) ? before + 1 : before;
    const int in_blocks = static_cast<int>(visible < blocks.columns ? visible : blocks.columns) * ratio.value;
    const int count = in_blocks + static_cast<int>(seen - visible * ratio.value);
    int token = -1;
    if (place < in_blocks) {
      if (block >= 0 && static_cast<unsigned>(block) < visible) token = (block - turn) * ratio.value + place;
    } else if (place < count) {
      token = static_cast<int>(visible * ratio.value) + (place - in_blocks);
    }
    list.row<int>(row)[place] = table.request_of_row != nullptr ? table.slot_of(own, token) : token;
    if (place == 0 && counts != nullptr) counts[row] = count;
  }
};

std::span<const Variant<ExpandBlocks>> expansion_variants();
std::span<const Variant<ResolveSlots>> resolution_variants();

}  // namespace samebits::sparse
