// What the ops have in common in which each row walks a list of its own, segment by segment. They share a
// twin and a kernel, for which an op's Call has:
//
//   RowQueries queries
//   List list_of(row), with segments(), and start(segment) up to that count; all but the last start a tile
//   int most_segments(), and most_places() in whole tiles
//   float output_factor(list, head, RowTotals), which turns a query's sums into its output
#pragma once

#include "ops/attention/layout.hpp"
#include "ops/attention/order.hpp"

namespace samebits::attention {

struct RowQueries {
  RowQueries(const TensorView& q_view, const TensorView& out_view, std::int64_t kv_heads, float score_scale)
      : q(q_view),
        out(out_view),
        rows(static_cast<int>(q_view.shape[0])),
        heads(static_cast<int>(q_view.shape[1])),
        group(static_cast<int>(heads / kv_heads)),
        key_size(static_cast<int>(q_view.shape[2])),
        value_size(static_cast<int>(out_view.shape[2])),
        scale(score_scale),
        dtype(q_view.dtype),
        out_dtype(out_view.dtype) {}

  Heads q;
  Heads out;
  int rows;
  int heads;
  int group;  // Query heads for each KV head.
  int key_size;
  int value_size;
  float scale;
  DType dtype;
  DType out_dtype;
};

struct RowTotals {
  bool has_keys;
  float level;
  float weight;

  // Without keys the sums are zero.
  [[nodiscard]] SAMEBITS_HD float factor() const { return has_keys ? normaliser(level, weight) : 0.0F; }
};

// Null for a hole.
struct KeyAndValue {
  const std::byte* key = nullptr;
  const std::byte* value = nullptr;
};

// Segments that are `stretch` times as long as those of heads of 128.
SAMEBITS_HD constexpr int stretched_start(int index, int stretch) {
  return stretch * segment_start(index, 128);
}
SAMEBITS_HD constexpr int stretched_count(int keys, int stretch) {
  return segment_count(ceil_div(keys, stretch), 128);
}

// For values of 512. The sums of one segment, for 64 heads, fill half of an SM's registers, so they must be
// merged rarely.
inline constexpr int kLatentStretch = 8;

}  // namespace samebits::attention
