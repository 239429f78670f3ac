// The indexer of sparse attention (QSA): it scores each block of 4 tokens against a row's index queries, and
// selects the best blocks. A layer runs IndexPrepare, then IndexSelect. See docs/orders/indexer.md.
//
// The index cache is [pages, page_size / 4, 128]: one compressed key for each block. It has the pages of the
// K and V caches, and the four index arrays are PagedAttention's, so one page table serves all three. Unused
// rows may hold anything.
//
// The index arrays are read where the tensors live, and never cause an access outside the views. As in
// PagedAttention, a row is padding if no request owns it or if it would lie before its request's first token.
// It is invalid if its context is past the op's limit, or if its request's kv_indptr or kv_last_page_len is
// out of range. All rows are invalid if qo_indptr descends or leaves [0, rows].
//
// In every view whose last axis has 128 values, that axis is contiguous and starts on a 16-byte boundary. The
// other strides are free, so q and k may be column ranges of one projection's output.
#pragma once

#include <cstdint>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

inline constexpr int kIndexHeads = 4;
inline constexpr int kIndexHeadSize = 128;
inline constexpr int kIndexBlockTokens = 4;

// With encode(x, w, p) = rope(x / sqrt(mean(x^2) + epsilon) * (1 + w), p), in one launch:
// - q_out = encode(q, q_weight, position) for each head of each row;
// - for each block that a row completes, its row of index_cache = encode(the mean of its four raw keys,
//   k_weight, the position of its first token).
//
// A block may span calls, so request b keeps its latest raw keys in raw_keys[ring_ids[b]], the key of
// position p at p % ring_size. A ring needs no clearing. To take back up to ring_size - 3 of the last call's
// tokens, such as rejected drafts, just describe a shorter request in the next call. The requests of one call
// must have distinct rings, and complete distinct rows of the cache.
//
// Padding rows get zeros. Invalid rows, such as those past rope_table, get NaN. Neither writes to the cache
// or a ring. A page or a ring that does not exist is not written, and keys read from such a ring are NaN.
struct IndexPrepare {
  static constexpr std::string_view kName = "index_prepare";

  TensorView q;                 // [rows, 4, 128] f32, bf16 or f16
  TensorView k;                 // [rows, 128] f32, bf16 or f16
  TensorView q_weight;          // [128] f32, bf16 or f16
  TensorView k_weight;          // [128] f32, bf16 or f16
  TensorView rope_table;        // [up to 2^24, rotary_size] f32; rotary_size is a multiple of 16, up to 128
  TensorView qo_indptr;         // [requests + 1] i32
  TensorView kv_indptr;         // [requests + 1] i32
  TensorView kv_indices;        // [any] i32
  TensorView kv_last_page_len;  // [requests] i32
  TensorView ring_ids;          // [requests] i32
  TensorView raw_keys;          // [rings, ring_size, 128], the dtype of k, updated; ring_size is 3 to 256
  TensorView index_cache;       // f32, bf16 or f16, written. Only the 16-bit types can be scored.
  TensorView q_out;             // [rows, 4, 128] f32, bf16 or f16, written. It may be q itself.
  float epsilon = 1e-6F;
};

// scores[i, b] = the sum over heads of max(0, q[i, head] . key of block b) / sqrt(128), for the lengths[i] =
// (position + 1) / 4 blocks that row i sees. Its other scores are left as they were.
//
// A padding row has length 0, and an invalid row -1. Blocks in a page outside the cache score NaN.
struct IndexScores {
  static constexpr std::string_view kName = "index_scores";

  TensorView q;                 // [rows, 4, 128], the dtype of the cache
  TensorView index_cache;       // bf16 or f16
  TensorView qo_indptr;         // [requests + 1] i32
  TensorView kv_indptr;         // [requests + 1] i32
  TensorView kv_indices;        // [any] i32
  TensorView kv_last_page_len;  // [requests] i32
  TensorView scores;            // [rows, at least max_kv_length / 4] f32, written
  TensorView lengths;           // [rows] i32, written
  // No request has more tokens than this. It sizes the grid, and changes no bit of a row within it. From 1 to
  // 2^22.
  std::int64_t max_kv_length = 0;
};

// TopK of IndexScores: each row's k best blocks, ascending, and then -1. Padding and invalid rows get only
// -1. Rows are scored a piece at a time, so the workspace stays under 65 MiB for the scores, plus what TopK
// needs for one piece.
struct IndexSelect {
  static constexpr std::string_view kName = "index_select";

  TensorView q;                 // As in IndexScores.
  TensorView index_cache;       //
  TensorView qo_indptr;         //
  TensorView kv_indptr;         //
  TensorView kv_indices;        //
  TensorView kv_last_page_len;  //
  TensorView blocks;            // [rows, k] i32, written; k is at most 2048
  std::int64_t max_kv_length = 0;
};

}  // namespace samebits
