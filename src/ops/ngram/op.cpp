// Checks and twin of the n-gram gate.
#include <bit>
#include <span>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "core/parallel.hpp"
#include "ops/ngram/gate_order.hpp"
#include "ops/ngram/kernels.hpp"
#include "ops/norm/check.hpp"

namespace samebits {
namespace ngram {
namespace {

// The norm's tree, over a run of chains that is not empty.
float tree_sum(std::span<const float> chains) {
  if (chains.size() == 1) return chains[0];
  const std::size_t half = std::bit_ceil(chains.size()) / 2;
  return tree_sum(chains.first(half)) + tree_sum(chains.subspan(half));
}

SAMEBITS_CPU_CLONES void gate_row(const GateOperands& op, std::int64_t token, std::int64_t stream) {
  const auto at = [&](const HeadRows& rows, int i) {
    return load_float(rows.row(token, stream), rows.dtype, i);
  };
  const auto squares_of = [&](const HeadRows& rows) {
    return sum_of_squares(rows.row(token, stream), rows.dtype, op.width);
  };
  std::array<float, kMaxGateWidth / kNormChain> chains{};
  for (int i = 0; i < op.width; ++i) {
    float& chain = chains[i / kNormChain];
    chain = add_product(chain, at(op.key, i), at(op.key_norm, i), at(op.streams, i), at(op.query_norm, i));
  }
  const GateFactors factors =
      gate_factors({squares_of(op.key), squares_of(op.streams), squares_of(op.value),
                    tree_sum(std::span(chains).first(ceil_div(op.width, kNormChain)))},
                   op.width, op.epsilon);
  for (int i = 0; i < op.width; ++i) {
    const float gated = factors.gate * at(op.value, i);
    store_float(op.streams.row(token, stream), DType::f32, i, at(op.streams, i) + gated);
    store_float(op.out.row(token, stream), op.out.dtype, i,
                normalized(gated, factors.inverse_rms, at(op.conv_norm, i)));
  }
}

HeadRows per_stream(const TensorView& weight) {
  const HeadRows rows = as_head_rows(weight);
  return {rows.data, 0, rows.token_bytes, rows.dtype};
}

}  // namespace

GateOperands operands_of(const NgramGate& op) {
  return {.key = as_head_rows(op.key),
          .value = as_head_rows(op.value),
          .streams = as_head_rows(op.streams),
          .key_norm = per_stream(op.key_norm),
          .query_norm = per_stream(op.query_norm),
          .conv_norm = per_stream(op.conv_norm),
          .out = as_head_rows(op.out),
          .stream_count = static_cast<int>(op.key.shape[1]),
          .width = static_cast<int>(op.key.shape[2]),
          .epsilon = op.epsilon};
}

}  // namespace ngram

template <>
struct OpTraits<NgramGate> {
  static Device check(const NgramGate& op) {
    OverlapChecker check(NgramGate::kName);
    check.read("key", op.key).rank(3);
    const Dims& shape = op.key.shape;
    check.require(shape[2] <= ngram::kMaxGateWidth, "key has rows of {}, past the limit of {}", shape[2],
                  ngram::kMaxGateWidth);
    check.read("value", op.value).dtype(op.key.dtype).shape({shape[0], shape[2]}).matrix();
    check.written("streams", op.streams).dtype(DType::f32).shape(shape);
    check.written("out", op.out).shape(shape);
    check_head_rows(check, "key", op.key);
    check_head_rows(check, "streams", op.streams);
    check_head_rows(check, "out", op.out);
    const Dims weights{shape[1], shape[2]};
    check.read("key_norm", op.key_norm).dtype(kFloatTypes).shape(weights).matrix();
    check.read("query_norm", op.query_norm).dtype(op.key_norm.dtype).shape(weights).matrix();
    check.read("conv_norm", op.conv_norm).dtype(op.key_norm.dtype).shape(weights).matrix();
    check_epsilon(check, op.epsilon);
    return check.finish();
  }
  static bool is_empty(const NgramGate& op) { return op.out.elements() == 0; }
  static void twin(const NgramGate& op) {
    const ngram::GateOperands operands = ngram::operands_of(op);
    const int streams = operands.stream_count;
    parallel_for(op.key.shape[0] * streams, rows_per_piece(operands.width),
                 [&](std::int64_t first, std::int64_t end) {
                   for (std::int64_t row = first; row < end; ++row)
                     ngram::gate_row(operands, row / streams, row % streams);
                 });
  }
  static auto kernels() { return ngram_gate_kernels(); }
};

SAMEBITS_DEFINE_OP(NgramGate);

}  // namespace samebits
