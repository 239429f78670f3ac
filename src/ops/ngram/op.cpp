// Checks and twins of the n-gram hash and gate.
#include "ops/ngram/op.hpp"

#include <algorithm>
#include <bit>
#include <span>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/overlap_checker.hpp"
#include "core/parallel.hpp"
#include "ops/ngram/order.hpp"
#include "ops/rowwise/norm/op.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kMaxTableRows = INT32_MAX;

std::vector<std::int64_t> read_integers(std::string_view name, const TensorView& view) {
  Checker check("n-gram table");
  check.tensor(name, view).dtype(DType::i64).rank(1).packed();
  check.require(!view.device.is_cuda(), "{} must be on the CPU", name);
  return {view.as<std::int64_t>(), view.as<std::int64_t>() + view.elements()};
}

}  // namespace

NgramScheme NgramScheme::read(const TensorView& multipliers, const TensorView& offsets,
                              const TensorView& sizes, std::int32_t eos_token) {
  return {read_integers("multipliers", multipliers), read_integers("offsets", offsets),
          read_integers("sizes", sizes), eos_token};
}

void check_scheme(const Checker& check, const NgramScheme& scheme, std::int64_t table_rows) {
  const std::int64_t tokens = std::ssize(scheme.multipliers);
  const std::int64_t heads = std::ssize(scheme.sizes);
  check.require(tokens >= 2 && tokens <= NgramScheme::kMaxTokens, "there must be 2 to {} multipliers, not {}",
                NgramScheme::kMaxTokens, tokens);
  check.require(std::ssize(scheme.offsets) == heads, "there are {} offsets for {} sizes",
                scheme.offsets.size(), heads);
  check.require(heads > 0 && heads <= NgramScheme::kMaxHeads && heads % (tokens - 1) == 0,
                "there must be 1 to {} heads, and equally many for each of the {} n-gram lengths, not {}",
                NgramScheme::kMaxHeads, tokens - 1, heads);
  check.require(scheme.eos_token >= 0, "eos_token must not be negative, but is {}", scheme.eos_token);
  const std::int64_t limit = std::min(table_rows, kMaxTableRows);
  for (std::int64_t head = 0; head < heads; ++head) {
    const std::int64_t offset = scheme.offsets[head];
    const std::int64_t size = scheme.sizes[head];
    check.require(size > 0, "head {} has size {}, which is not positive", head, size);
    check.require(offset >= 0 && size <= limit - offset,
                  "head {} has {} rows from row {} on, which do not lie within the first {}", head, size,
                  offset, limit);
  }
}

void check_contexts(Checker& check, const TensorView& contexts, const NgramScheme& scheme) {
  const Argument argument = check.tensor("contexts", contexts).dtype(DType::i32).rank(2);
  argument.shape({contexts.shape[0], std::ssize(scheme.multipliers)}).matrix();
}

NgramHasher::NgramHasher(const NgramScheme& scheme)
    : heads_per_length_(static_cast<int>(scheme.sizes.size() / (scheme.multipliers.size() - 1))),
      eos_token_(scheme.eos_token) {
  std::ranges::copy(scheme.multipliers, multipliers_);
  std::ranges::copy(scheme.offsets, offsets_);
  std::ranges::copy(scheme.sizes, sizes_);
}

template <>
struct OpTraits<NgramHash> {
  static Device check(const NgramHash& op) {
    Checker check(NgramHash::kName);
    check_scheme(check, op.scheme, kMaxTableRows);
    check_contexts(check, op.contexts, op.scheme);
    check.tensor("out", op.out)
        .dtype(DType::i32)
        .shape({op.contexts.shape[0], std::ssize(op.scheme.sizes)})
        .matrix()
        .apart_from("contexts", op.contexts);
    return check.device();
  }
  static bool is_empty(const NgramHash& op) { return op.out.elements() == 0; }
  static void twin(const NgramHash& op) {
    const NgramHasher hasher(op.scheme);
    const Matrix contexts = as_matrix(op.contexts);
    const Matrix out = as_matrix(op.out);
    parallel_for(out.rows, rows_per_piece(out.columns), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) {
        for (int head = 0; head < out.columns; ++head) {
          out.row<std::int32_t>(row)[head] = hasher.row_of(contexts.row<std::int32_t>(row), head);
        }
      }
    });
  }
  static auto kernels() { return ngram_hash_kernels(); }
};

SAMEBITS_DEFINE_OP(NgramHash);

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
