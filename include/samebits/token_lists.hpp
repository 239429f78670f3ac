// From chosen blocks to the tokens that a row attends to, and from tokens to their slots in a paged cache.
// Lists keep their logical order, duplicates and holes: no address decides a place. Rows may have any even
// spacing.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// Token t of request b lies in slot kv_indices[kv_indptr[b] + t / page_size] * page_size + t % page_size. It
// has slot -1 if t is negative or past the request's pages, or if the request, its kv_indptr or the page is
// out of range.
struct PageTable {
  TensorView requests;    // [rows] i32: whose tokens each row lists
  TensorView kv_indptr;   // [requests + 1] i32
  TensorView kv_indices;  // [any] i32
  std::int64_t page_size = 0;
  std::int64_t pages = 0;  // In the cache, which has fewer than 2^31 slots.
};

// Where each row stands, for an op that takes the sizes of a PageTable from its cache.
struct RowPlaces {
  TensorView positions;   // [rows] i32. A negative one marks padding.
  TensorView requests;    // [rows] i32
  TensorView kv_indptr;   // [requests + 1] i32
  TensorView kv_indices;  // [any] i32
};

// A row at position t can see n = (t + 1) / ratio whole blocks. Its list is the tokens of its first min(K, n)
// blocks, then the tail n * ratio to t, then -1. A block outside [0, n) gives holes of -1, and a negative
// position an empty list.
struct ExpandBlocks {
  static constexpr std::string_view kName = "expand_blocks";

  TensorView blocks;                 // [rows, K] i32
  TensorView positions;              // [rows] i32
  TensorView list;                   // [rows, (K + 1) * ratio - 1] i32, written
  std::optional<TensorView> counts;  // [rows] i32, written: how many places its blocks and tail take
  std::int64_t ratio = 4;            // Tokens in a block, from 1 to 1024.
  std::optional<PageTable> table;    // If given, the list holds slots, as after ResolveSlots.
};

struct ResolveSlots {
  static constexpr std::string_view kName = "resolve_slots";

  TensorView tokens;  // [rows, width] i32
  TensorView slots;   // [rows, width] i32, written
  PageTable table;
};

}  // namespace samebits
