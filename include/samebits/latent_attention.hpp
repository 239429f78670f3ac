// Multi-head latent attention (MLA), in its absorbed form. A token has one row in the cache for all heads: a
// latent of 512 values, and then 64 rotary ones. The whole row is its key, and the latent is its value.
//
// A latent cache is [pages, page_size, width], and its dtype and width say how a row is stored: bf16 or f16
// and 576, u8 and 656 for FP8, or u8 and 432 for NVFP4. docs/orders/cache-formats.md has the bytes. Rows
// start on 16-byte boundaries, as does every head here, and there are fewer than 2^31 slots.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"
#include "samebits/token_lists.hpp"

namespace samebits {

inline constexpr int kLatentSize = 512;
inline constexpr int kLatentRotarySize = 64;
inline constexpr int kLatentRowSize = kLatentSize + kLatentRotarySize;
inline constexpr int kFp8LatentBytes = 656;
inline constexpr int kNvfp4LatentBytes = 432;

// Norms each row's latent as RmsNorm does, rotates its last 64 values, and stores it in slots[i] = page *
// page_size + offset. It rotates the queries' rotary values too. Positions are as for Rope, and slots as for
// CacheWrite.
struct LatentCacheWrite {
  static constexpr std::string_view kName = "latent_cache_write";

  TensorView latent;     // [rows, 576] bf16 or f16
  TensorView weight;     // [512] f32, bf16 or f16
  TensorView q;          // [rows, heads, 64], the dtype of latent
  TensorView positions;  // [rows] i32
  TensorView table;      // [any, 64] f32, from make_rope_table()
  TensorView slots;      // [rows] i32
  TensorView cache;      // written
  TensorView q_out;      // The shape and dtype of q, written
  float epsilon = 1e-6F;
  bool interleaved = true;  // Columns 2i and 2i + 1 turn together. Otherwise i and i + 32 do.
};

// out = softmax(scale * q k^T) v, over the tokens up to a row's own, or over those that it lists. A list of
// tokens 0 to t gives the bits of the first.
//
// A token without a slot, such as -1, is a hole: it keeps its place and weighs nothing. A row with nothing
// else gets zeros, as padding does. One whose position is max_kv_length or more gets NaN.
struct LatentAttention {
  static constexpr std::string_view kName = "latent_attention";

  // [rows, heads, 576] bf16 or f16; the dtype of the cache, unless that is u8. With heads of 512, the cache's
  // rows lack their rotary values too.
  TensorView q;
  TensorView cache;
  RowPlaces places;
  TensorView out;  // [rows, heads, 512] f32 or the dtype of q, written. It may be q's first 512 columns.
  // It sizes the grid and the workspace, and changes no bit of a row within it. From 1 to 2^24.
  std::int64_t max_kv_length = 0;
  float scale = 0;  // Positive. It follows from the heads before they were absorbed, so it has no default.
  // [rows, K] i32. A row at position t takes its first min(K, t + 1).
  std::optional<TensorView> tokens;
};

}  // namespace samebits
