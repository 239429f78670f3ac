// Causal grouped-query attention over a paged cache, with FlashInfer's conventions for pages and ragged
// batches.
//
// K and V caches are two views [pages, page_size, kv_heads, head_size] of bf16 or f16. Their first three
// strides are free, so they may be separate, or interleaved by page or by token. page_size is a multiple of
// 16, head_size is 64, 128 or 256, and there are fewer than 2^31 slots (pages x page_size). Unused slots may
// hold anything.
//
// An FP8 cache is u8, with head_size + 8 bytes on its last axis and heads on 8-byte boundaries. A write
// quantizes each head by itself, and attention widens it to the dtype of q: see docs/orders/cache-formats.md.
// Where a tensor must have the dtype of the caches, it may then be bf16 or f16.
//
// In every 16- or 32-bit float view here, the last axis is contiguous and each head starts on a 16-byte
// boundary. The other strides are free, so q, k and v may be column ranges of one fused buffer.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// How a model keeps its keys and values.
enum class CacheFormat : std::uint8_t {
  sixteen_bit,
  fp8,
  nvfp4,  // For latent attention alone.
};

inline constexpr int kFp8HeadTailBytes = 8;

// Copies row i of k and v to slot slots[i] = page * page_size + offset. A slot outside the cache, such as -1,
// marks a padding row, which writes nothing. The other slots of one call must be distinct.
struct CacheWrite {
  static constexpr std::string_view kName = "cache_write";

  TensorView k;        // [rows, kv_heads, head_size], the dtype of the caches
  TensorView v;        // [rows, kv_heads, head_size]
  TensorView slots;    // [rows] i32
  TensorView k_cache;  // written
  TensorView v_cache;  // written
};

// out = softmax(scale * q k^T) v, where query head h reads KV head h / (heads / kv_heads).
//
// Request b owns rows [qo_indptr[b], qo_indptr[b + 1]) of q, and the pages listed in
// kv_indices[kv_indptr[b] .. kv_indptr[b + 1]). Its last page holds kv_last_page_len[b] tokens. Its rows are
// its last tokens, already written to the cache, and each attends to the tokens up to itself.
//
// The four index arrays are read where the tensors live, so they may change between replays of a graph. They
// never cause an access outside the views.
// - Padding rows get zeros: rows that no request owns, and rows that would lie before their request's first
//   token, such as those of a request with no pages.
// - A row gets NaN if it attends to more than max_kv_length tokens or to a page outside the cache, or if its
//   request's kv_indptr or kv_last_page_len is out of range. All rows do if qo_indptr descends or leaves
//   [0, rows].
struct PagedAttention {
  static constexpr std::string_view kName = "paged_attention";

  TensorView q;                 // [rows, heads, head_size], the dtype of the caches
  TensorView k_cache;           //
  TensorView v_cache;           //
  TensorView qo_indptr;         // [requests + 1] i32
  TensorView kv_indptr;         // [requests + 1] i32
  TensorView kv_indices;        // [any] i32
  TensorView kv_last_page_len;  // [requests] i32
  TensorView out;               // [rows, heads, head_size] f32 or the dtype of q, written
  // No request has more tokens than this. It sizes the grid and the workspace, and changes no bit of a row
  // within it. From 1 to 2^24.
  std::int64_t max_kv_length = 0;
  std::optional<float> scale;  // Positive. The default is 1 / sqrt(head_size).
};

}  // namespace samebits
