// The indexer of DeepSeek's sparse attention (DSA), which chooses single tokens for LatentAttention.
//
// The index cache is [pages, page_size, 128] of bf16 or f16, with a key for each token. Keys and query heads
// start on 16-byte boundaries. See docs/orders/token-indexer.md.
#pragma once

#include <cstdint>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"
#include "samebits/token_lists.hpp"

namespace samebits {

inline constexpr int kTokenKeySize = 128;
inline constexpr int kMaxTokenIndexHeads = 64;

// Stores LayerNorm(k) with its first 64 values rotated, and rotates the first 64 of each query head in place.
// Positions are as for Rope, and slots as for CacheWrite.
struct TokenKeyWrite {
  static constexpr std::string_view kName = "token_key_write";

  TensorView q;            // [rows, heads, 128], the dtype of the cache, updated in place
  TensorView k;            // [rows, 128], the dtype of the cache
  TensorView weight;       // [128] f32, bf16 or f16
  TensorView bias;         // [128] f32, bf16 or f16
  TensorView positions;    // [rows] i32
  TensorView table;        // [any, 64] f32, from make_rope_table()
  TensorView slots;        // [rows] i32
  TensorView index_cache;  // written
  float epsilon = 1e-6F;
  bool interleaved = false;  // Columns 2i and 2i + 1 turn together. Otherwise i and i + 32 do.
};

// For each token up to a row's own, the sum over the heads of weight * max(0, q . key); or -infinity if the
// token has no slot. `lengths` says how many scores that makes, and the others are left as they were. It is 0
// for padding, and for a row whose scores would not fit.
struct TokenScores {
  static constexpr std::string_view kName = "token_scores";

  TensorView q;        // [rows, heads, 128], the dtype of the cache; heads is a multiple of 8, up to 64
  TensorView weights;  // [rows, heads] f32, bf16 or f16
  TensorView index_cache;
  RowPlaces places;
  TensorView scores;   // [rows, 1 to 2^20] f32, written
  TensorView lengths;  // [rows] i32, written
};

// TopK of TokenScores: each row's k best tokens, ascending, and then -1. Rows are scored a piece at a time,
// so the workspace stays under 65 MiB for the scores, plus what TopK needs for one piece.
struct TokenSelect {
  static constexpr std::string_view kName = "token_select";

  TensorView q;            // As in TokenScores.
  TensorView weights;      //
  TensorView index_cache;  //
  RowPlaces places;
  TensorView tokens;  // [rows, k] i32, written; k is at most 2048
  // From 1 to 2^20. A row whose position is this or more gets only -1.
  std::int64_t max_kv_length = 0;
};

}  // namespace samebits
