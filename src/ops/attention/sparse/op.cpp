// Checks of sparse attention and its two halves.
#include "ops/attention/sparse/op.hpp"

#include <array>
#include <bit>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/attention/layout.hpp"
#include "ops/attention/order.hpp"

namespace samebits {
namespace {

using attention::check_distinct_heads;
using attention::check_heads;
using attention::kMaxKeys;

void check_head_size(const Checker& check, std::int64_t head_size) {
  check.require(head_size == 64 || head_size == 128 || head_size == 256,
                "the head size must be 64, 128 or 256, not {}", head_size);
}

void check_listed(Checker& check, const ListedQueries& op) {
  attention::check_cache(check, op.k_cache, op.v_cache);
  attention::check_queries(check, op.q, op.k_cache, op.scale);
  const Argument slots = check.tensor("slots", op.slots).dtype(DType::i32).rank(2).matrix();
  const std::int64_t width = op.slots.shape[1];
  slots.shape({op.q.shape[0], width});
  check.require(width >= 1 && width <= kMaxKeys, "slots must have 1 to {} columns, not {}", kMaxKeys, width);
  if (op.counts) check.tensor("counts", *op.counts).dtype(DType::i32).shape({op.q.shape[0]}).packed();
}

void check_apart(const Argument& written, const ListedQueries& op) {
  written.apart_from("q", op.q)
      .apart_from("k_cache", op.k_cache)
      .apart_from("v_cache", op.v_cache)
      .apart_from("slots", op.slots);
  if (op.counts) written.apart_from("counts", *op.counts);
}

Argument check_output(Checker& check, const TensorView& out, const std::optional<TensorView>& gate,
                      const Dims& shape) {
  const Argument argument = check_heads(check, "out", out, 3).dtype(kFloatTypes).shape(shape);
  check_distinct_heads(check, "out", out);
  if (gate) check_heads(check, "gate", *gate, 3).dtype(kFloatTypes).shape(shape).apart_from("out", out);
  return argument;
}

// Returns the shape of their queries.
Dims check_sums(Checker& check, const SegmentSums& sums) {
  check_heads(check, "values", sums.values, 4).dtype(DType::f32);
  const Dims& shape = sums.values.shape;
  check_head_size(check, shape[3]);
  check.require(
      shape[1] >= 1 && shape[0] <= kMaxExtent / shape[1] && shape[1] <= kMaxExtent && shape[2] <= kMaxExtent,
      "values has shape {}, but needs a head, and has a limit of 2^30 segments and rows x heads",
      to_string(shape));
  check.tensor("weights", sums.weights)
      .dtype(DType::f32)
      .shape(with_last(shape, 2))
      .aligned(2 * sizeof(float));
  check.require(sums.weights.strides[3] == 1 || sums.weights.elements() == 0,
                "weights must have a contiguous last axis, but has strides {}",
                to_string(sums.weights.strides));
  return {shape[0], shape[1], shape[3]};
}

}  // namespace

std::int64_t attention_segments(std::int64_t width, std::int64_t head_size) {
  const Checker check("attention_segments");
  check_head_size(check, head_size);
  check.require(width >= 0 && width <= kMaxKeys, "width must be from 0 to {}, not {}", kMaxKeys, width);
  return attention::segment_count(static_cast<int>(width), static_cast<int>(head_size));
}

std::int64_t attention_segment_start(std::int64_t segment, std::int64_t head_size) {
  const std::int64_t most = attention_segments(kMaxKeys, head_size);
  Checker("attention_segment_start")
      .require(segment >= 0 && segment <= most, "segment must be from 0 to {}, not {}", most, segment);
  return attention::segment_start(static_cast<int>(segment), static_cast<int>(head_size));
}

template <>
struct OpTraits<SparseAttention> {
  static Device check(const SparseAttention& op) {
    Checker check(SparseAttention::kName);
    check_listed(check, op.queries);
    const TensorView& q = op.queries.q;
    check_apart(check_output(check, op.out, op.gate, q.shape).dtype(std::array{DType::f32, q.dtype}),
                op.queries);
    return check.device();
  }
  static bool is_empty(const SparseAttention& op) { return op.out.elements() == 0; }
  static void twin(const SparseAttention& op, int numerics) { sparse::attention_twin(op, numerics); }
  static auto kernels() { return sparse::attention_variants(); }
  static TuningKey key(const SparseAttention& op) {
    const ListedQueries& queries = op.queries;
    return {SparseAttention::kName,
            queries.q.shape[0],
            {{{"heads", queries.q.shape[1]},
              {"kv_heads", queries.k_cache.shape[2]},
              {"head_size", queries.q.shape[2]},
              {"width", queries.slots.shape[1]}}}};
  }
  static std::string_view choose(const SparseAttention& op) { return sparse::choose_attention(op); }
};

template <>
struct OpTraits<SparsePartials> {
  static Device check(const SparsePartials& op) {
    Checker check(SparsePartials::kName);
    check_listed(check, op.queries);
    const auto& [weights, values] = op.sums;
    const Dims shape = check_sums(check, op.sums);
    check.require(shape == op.queries.q.shape, "values has shape {}, which does not suit q's {}",
                  to_string(values.shape), to_string(op.queries.q.shape));
    const std::int64_t segments = attention_segments(op.queries.slots.shape[1], shape[2]);
    check.require(op.first_segment >= 0 && op.first_segment <= segments - values.shape[2],
                  "{} segments from first_segment {} do not lie among the list's {}", values.shape[2],
                  op.first_segment, segments);
    check_distinct_heads(check, "weights", weights);
    check_distinct_heads(check, "values", values);
    check_apart(check.tensor("weights", weights).apart_from("values", values), op.queries);
    check_apart(check.tensor("values", values), op.queries);
    return check.device();
  }
  static bool is_empty(const SparsePartials& op) { return op.sums.values.elements() == 0; }
  static void twin(const SparsePartials& op, int numerics) { sparse::partials_twin(op, numerics); }
  static auto kernels() { return sparse::partials_variants(); }
};

template <>
struct OpTraits<MergePartials> {
  static Device check(const MergePartials& op) {
    Checker check(MergePartials::kName);
    const Dims shape = check_sums(check, op.sums);
    check_output(check, op.out, op.gate, shape)
        .apart_from("weights", op.sums.weights)
        .apart_from("values", op.sums.values);
    return check.device();
  }
  static bool is_empty(const MergePartials& op) { return op.out.elements() == 0; }
  static void twin(const MergePartials& op) { sparse::merge_twin(op); }
  static auto kernels() { return sparse::merge_variants(); }
};

SAMEBITS_DEFINE_OP(SparseAttention);
SAMEBITS_DEFINE_OP(SparsePartials);
SAMEBITS_DEFINE_OP(MergePartials);

}  // namespace samebits
