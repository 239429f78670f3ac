// What the ops have in common in which each row walks a list of its own, segment by segment. They share a
// twin and a kernel, for which an op's Call has:
//
//   RowQueries queries
//   List list_of(row), with segments(), and start(segment) up to that count; all but the last start a tile
//   int most_segments(), and most_places() in whole tiles
//   float output_factor(list, head, RowTotals), which turns a query's sums into its output
//   if ranks can deal out its segments: RowPartials partials, deal.ranks and own_segment(list, index)
#pragma once

#include "core/workspace.hpp"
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

// The sums of single segments. A level of -infinity marks one without keys.
struct RowPartials {
  RowPartials() = default;
  RowPartials(const RowQueries& queries, int most_segments, WorkspaceCursor& workspace)
      : segments(most_segments),
        value_pitch(queries.value_size),
        levels_and_weights(workspace.take<float>(std::int64_t{queries.rows} * queries.heads * segments * 2)),
        values(workspace.take<float>(std::int64_t{queries.rows} * queries.heads * segments * value_pitch)) {}
  // An op's output, in which each segment's values are followed by its level and its weight.
  explicit RowPartials(const TensorView& sums)
      : segments(static_cast<int>(sums.shape[2])),
        pair_pitch(static_cast<int>(sums.shape[3])),
        value_pitch(pair_pitch),
        levels_and_weights(sums.as<float>() + value_pitch - 2),
        values(sums.as<float>()) {}

  int segments = 0;  // Zero if the blocks walk.
  int pair_pitch = 2;
  int value_pitch = 0;
  float* levels_and_weights = nullptr;  // [rows, heads, segments, pair_pitch]
  float* values = nullptr;              // [rows, heads, segments, value_pitch]
};

// Whether a call leaves the sums of its own segments, and no output.
template <class Call>
SAMEBITS_HD bool is_dealt(const Call& call) {
  if constexpr (requires { call.partials; }) return call.partials.segments > 0;
  return false;
}

// The segment whose sums are a list's partials[index], and the other way round.
template <class Call>
SAMEBITS_HD int dealt_segment(const Call& call, const typename Call::List& list, int index) {
  if constexpr (requires { call.partials; }) return call.own_segment(list, index);
  return index;
}
template <class Call>
SAMEBITS_HD int partial_index(const Call& call, int segment) {
  if constexpr (requires { call.partials; }) return call.deal.ranks.divide(segment);
  return segment;
}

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
