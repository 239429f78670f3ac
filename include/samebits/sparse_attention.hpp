// Attention in which each row has its own list of cache slots. It has the order of PagedAttention, with a
// key's place in the list for its position: a list of tokens 0 to t gives the bits of dense attention. Caches
// and heads are laid out as attention.hpp says.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// A slot outside the cache, such as -1, is a hole: it keeps its place and weighs nothing. A duplicate counts
// twice.
struct ListedQueries {
  TensorView q;        // [rows, heads, head_size], the dtype of the caches
  TensorView k_cache;  //
  TensorView v_cache;  //
  TensorView slots;    // [rows, 1 to 2^24] i32, with any even spacing
  // [rows] i32. Places from a row's count on are holes, and take no time.
  std::optional<TensorView> counts;
  std::optional<float> scale;  // Positive. The default is 1 / sqrt(head_size).
};

// A row whose list has only holes gets zeros.
struct SparseAttention {
  static constexpr std::string_view kName = "sparse_attention";

  ListedQueries queries;
  TensorView out;  // [rows, heads, head_size] f32 or the dtype of q, written
  // [rows, heads, head_size] f32, bf16 or f16. The output is multiplied by its sigmoid before it is narrowed.
  std::optional<TensorView> gate;
};

// Each query's softmax over single segments of its list, not yet normalised. The first three strides are
// free, so a rank can write its range of a gathered buffer.
struct SegmentSums {
  // [rows, heads, segments, 2] f32: the level, or -infinity without a key, and the sum of the weights.
  TensorView weights;
  TensorView values;  // [rows, heads, segments, head_size] f32
};

// The first half of SparseAttention, for as many segments as `sums` has. It reads only their places of the
// lists.
struct SparsePartials {
  static constexpr std::string_view kName = "sparse_partials";

  ListedQueries queries;
  SegmentSums sums;  // Written.
  std::int64_t first_segment = 0;
};

// The second half. All segments in ascending order give the bits of SparseAttention, whoever computed each.
struct MergePartials {
  static constexpr std::string_view kName = "merge_partials";

  SegmentSums sums;
  TensorView out;  // [rows, heads, head_size] f32, bf16 or f16, written
  std::optional<TensorView> gate;
};

// How many segments a list of `width` places has, and the place where one of them begins.
std::int64_t attention_segments(std::int64_t width, std::int64_t head_size);
std::int64_t attention_segment_start(std::int64_t segment, std::int64_t head_size);

}  // namespace samebits
