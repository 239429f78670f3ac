// The parts of a checked sparse attention call as the twins and the kernels see them.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/divisor.hpp"
#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "numerics/elementary.hpp"
#include "ops/attention/layout.hpp"
#include "ops/attention/order.hpp"
#include "samebits/sparse_attention.hpp"

namespace samebits::sparse {

// The level of a segment that has only holes. One whose keys all weigh nothing has kEmptyLevel.
inline constexpr float kNoKeys = -INFINITY;

struct Queries {
  explicit Queries(const ListedQueries& op)
      : q(op.q),
        cache(op.k_cache, op.v_cache),
        slots(as_matrix(op.slots)),
        counts(op.counts ? op.counts->as<int>() : nullptr),
        page_size(Divisor::of(cache.page_size)),
        group(static_cast<int>(op.q.shape[1]) / cache.kv_heads),
        scale(op.scale.value_or(attention::default_scale(cache.head_size))) {}

  [[nodiscard]] SAMEBITS_HD int rows() const { return static_cast<int>(slots.rows); }
  [[nodiscard]] int segments() const {
    return attention::segment_count(static_cast<int>(slots.columns), cache.head_size);
  }

  // From here on, the row's list has only holes.
  [[nodiscard]] SAMEBITS_HD int end_of(int row) const {
    const auto width = static_cast<int>(slots.columns);
    const int count = counts != nullptr ? counts[row] : width;
    return count < 0 ? 0 : (count < width ? count : width);
  }

  // For a slot inside the cache.
  [[nodiscard]] SAMEBITS_HD std::byte* head_at(const attention::Pages& pages, int slot, int kv_head) const {
    const int page = page_size.divide(slot);
    return pages.at(page, slot - page * page_size.value, kv_head);
  }

  attention::Heads q;
  attention::Cache cache;
  Matrix slots;
  const int* counts;
  Divisor page_size;
  int group;  // Query heads for each KV head.
  float scale;
};

// [rows, heads, segments, any] of f32.
struct BySegment {
  BySegment() = default;
  explicit BySegment(const TensorView& view)
      : data(view.as<float>()),
        row_stride(view.strides[0]),
        head_stride(view.strides[1]),
        segment_stride(view.strides[2]) {}

  [[nodiscard]] SAMEBITS_HD float* at(std::int64_t row, std::int64_t head, std::int64_t segment) const {
    return data + row * row_stride + offset(head, segment);
  }
  [[nodiscard]] SAMEBITS_HD std::int64_t offset(std::int64_t heads, std::int64_t segments) const {
    return heads * head_stride + segments * segment_stride;
  }

  float* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t segment_stride = 0;
};

struct Partials {
  Partials() = default;
  explicit Partials(const SegmentSums& sums, std::int64_t first = 0)
      : weights(sums.weights),
        values(sums.values),
        first_segment(static_cast<int>(first)),
        segments(static_cast<int>(sums.values.shape[2])) {}

  BySegment weights;
  BySegment values;
  int first_segment = 0;  // Of the list, which is segment 0 here.
  int segments = 0;
};

using attention::stored_sum;

struct Output {
  Output(const TensorView& out_view, const std::optional<TensorView>& gate_view)
      : out(out_view),
        gate(gate_view.value_or(out_view)),
        out_dtype(out_view.dtype),
        gate_dtype(gate_view.value_or(out_view).dtype),
        is_gated(gate_view.has_value()) {}

  [[nodiscard]] SAMEBITS_HD float load_gate(int row, int head, int column) const {
    return is_gated ? load_float(gate.at(row, head), gate_dtype, column) : 0.0F;
  }

  struct Column {
    bool has_keys;
    float sum;
    float normaliser;
    float gate;
  };

  [[nodiscard]] SAMEBITS_HD float opening(float gate_value) const {
    return is_gated ? elementary::sigmoid(gate_value) : 1.0F;
  }
  // With the gate's opening() in its place.
  [[nodiscard]] SAMEBITS_HD static float opened(const Column& total) {
    return total.has_keys ? attention::normalise(total.sum, total.normaliser) * total.gate : 0.0F;
  }
  [[nodiscard]] SAMEBITS_HD float result(const Column& total) const {
    return opened({total.has_keys, total.sum, total.normaliser, opening(total.gate)});
  }

  SAMEBITS_HD void store(int row, int head, int column, const Column& total) const {
    store_float(out.at(row, head), out_dtype, column, result(total));
  }

  attention::Heads out;
  attention::Heads gate;
  DType out_dtype;
  DType gate_dtype;
  bool is_gated;
};

void attention_twin(const SparseAttention& op, int numerics);
void partials_twin(const SparsePartials& op, int numerics);
void merge_twin(const MergePartials& op);

std::span<const Variant<SparseAttention>> attention_variants();
std::span<const Variant<SparsePartials>> partials_variants();
std::span<const Variant<MergePartials>> merge_variants();
std::string_view choose_attention(const SparseAttention& op);

// A settled gate may be read beside the kernel before.
void launch_merge(const MergePartials& op, bool gate_is_settled, const Launch& launch);

}  // namespace samebits::sparse
