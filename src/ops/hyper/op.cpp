// Checks and dispatch of the hyper-connection ops.
#include "ops/hyper/op.hpp"

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/hyper/order.hpp"
#include "ops/rowwise/norm/op.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits::hyper {

Mix mix_of(const HyperMix& op, WorkspaceCursor& workspace) {
  const auto width = static_cast<int>(op.streams.shape[2]);
  Mix mix{.update = {joined(op.streams), matrix_or_none(op.y), matrix_or_none(op.injection), width},
          .norm_weight = as_matrix(op.norm_weight),
          .down = as_matrix(op.down),
          .inject = matrix_or_none(op.inject),
          .up = as_matrix(op.up),
          .out = as_matrix(op.out),
          .next_injection = matrix_or_none(op.next_injection),
          .rows = op.streams.shape[0],
          .width = width,
          .rank = static_cast<int>(op.down.shape[0]),
          .epsilon = op.epsilon,
          .constant_weights = op.constant_weights};
  const auto take = [&](DType dtype, int columns) {
    const auto row_bytes = static_cast<std::int64_t>(columns * size_of(dtype));
    return Matrix{workspace.take<std::byte>(mix.rows * row_bytes), mix.rows, columns, row_bytes, dtype};
  };
  mix.normed = take(op.down.dtype, kStreams * width);
  mix.sums = take(DType::f32, kStreams * mix.stream_pitch());
  mix.low = take(op.down.dtype, mix.rank);
  mix.kept_injection = take(DType::f32, kStreams);
  return mix;
}

std::size_t workspace_bytes(const HyperMix& op) {
  WorkspaceCursor counter;
  mix_of(op, counter);
  return counter.bytes();
}

}  // namespace samebits::hyper

namespace samebits {
namespace {

using hyper::kStreams;

constexpr std::size_t kRowAlignment = 16;

// A Checker that also keeps each written tensor apart from all others.
class HyperChecker : public OverlapChecker {
 public:
  using OverlapChecker::OverlapChecker;

  // Returns the shape of one stream.
  Dims streams(const Argument& argument, std::string_view name, const TensorView& view) const {
    argument.rank(3).shape({view.shape[0], kStreams, view.shape[2]});
    const std::int64_t width = view.shape[2];
    require(width % 8 == 0, "{} must have a width that is a multiple of 8, not {}", name, width);
    require(view.shape[0] <= kMaxExtent / kStreams && width <= kMaxExtent / kStreams,
            "{} may have at most {} rows and columns", name, kMaxExtent / kStreams);
    require(view.elements() == 0 || (view.strides[2] == 1 && view.strides[1] == width),
            "each row of {} must be packed", name);
    require(view.shape[0] <= 1 || view.strides[0] >= kStreams * width, "the rows of {} must not overlap",
            name);
    argument.aligned(kRowAlignment);
    return {view.shape[0], width};
  }

  void together(std::string_view names, bool first, bool second) const {
    require(first == second, "{} must both be given, or neither", names);
  }
};

void check_wide(const Argument& argument, std::span<const DType> dtypes, const Dims& shape) {
  argument.dtype(dtypes).shape(shape).matrix().aligned(kRowAlignment);
}

void check_per_stream(const Argument& argument, std::int64_t rows) {
  argument.dtype(DType::f32).shape({rows, kStreams}).matrix();
}

void check_mix_weights(HyperChecker& check, const HyperMix& op, std::int64_t width) {
  check.require(width > 0 && width % 64 == 0 && width <= HyperMix::kMaxWidth,
                "streams must have a width that is a multiple of 64 up to {}, not {}", HyperMix::kMaxWidth,
                width);
  check_wide(check.read("norm_weight", op.norm_weight), kFloatTypes, {kStreams, width});
  const Argument down = check.read("down", op.down).rank(2);
  const std::int64_t rank = op.down.shape[0];
  check_wide(down, kHalfTypes, {rank, kStreams * width});
  check.require(rank > 0 && rank % 16 == 0 && rank <= HyperMix::kMaxRank,
                "down must have a number of rows that is a multiple of 16 up to {}, not {}",
                HyperMix::kMaxRank, rank);
  const std::span dtype(&op.down.dtype, 1);
  check_wide(check.read("up", op.up), dtype, {kStreams * width, rank});
  if (op.inject) check_wide(check.read("inject", *op.inject), dtype, {kStreams, kStreams * width});
}

}  // namespace

template <>
struct OpTraits<HyperInject> {
  static Device check(const HyperInject& op) {
    HyperChecker check(HyperInject::kName);
    const Dims stream =
        check.streams(check.written("streams", op.streams).dtype(DType::f32), "streams", op.streams);
    check_wide(check.read("y", op.y), kFloatTypes, stream);
    if (op.injection) check_per_stream(check.read("injection", *op.injection), stream[0]);
    return check.finish();
  }
  static bool is_empty(const HyperInject& op) { return op.streams.elements() == 0; }
  static void twin(const HyperInject& op) { hyper::twin(op); }
  static auto kernels() { return hyper::inject_kernels(); }
};

template <>
struct OpTraits<HyperMix> {
  static Device check(const HyperMix& op) {
    HyperChecker check(HyperMix::kName);
    check.together("y and injection", op.y.has_value(), op.injection.has_value());
    check.together("inject and next_injection", op.inject.has_value(), op.next_injection.has_value());
    const Dims stream =
        check.streams(check.written("streams", op.streams).dtype(DType::f32), "streams", op.streams);
    check_mix_weights(check, op, stream[1]);
    check_epsilon(check, op.epsilon);
    check_wide(check.written("out", op.out), kFloatTypes, stream);
    if (op.y) check_wide(check.read("y", *op.y), kFloatTypes, stream);
    if (op.next_injection) check_per_stream(check.written("next_injection", *op.next_injection), stream[0]);
    if (op.injection && !(op.next_injection && same_view(*op.injection, *op.next_injection))) {
      check_per_stream(check.read("injection", *op.injection), stream[0]);
    }
    return check.finish();
  }
  static bool is_empty(const HyperMix& op) { return op.out.elements() == 0; }
  static void twin(const HyperMix& op) { hyper::twin(op); }
  static auto kernels() { return hyper::mix_kernels(); }
  static TuningKey key(const HyperMix& op) {
    return {HyperMix::kName, op.out.shape[0], {{{"width", op.out.shape[1]}, {"rank", op.down.shape[0]}}}};
  }
  static std::string_view choose(const HyperMix& op) { return hyper::estimate_mix_variant(op); }
};

template <>
struct OpTraits<HyperGates> {
  static Device check(const HyperGates& op) {
    HyperChecker check(HyperGates::kName);
    check.together("inject_sums and injection", op.inject_sums.has_value(), op.injection.has_value());
    check.read("down_sums", op.down_sums).dtype(DType::f32).rank(2).matrix();
    check.require(op.down_sums.shape[1] > 0, "down_sums must have at least one column");
    check.written("low", op.low).dtype(kFloatTypes).shape(op.down_sums.shape).matrix();
    if (op.inject_sums) check_per_stream(check.read("inject_sums", *op.inject_sums), op.low.shape[0]);
    if (op.injection) check_per_stream(check.written("injection", *op.injection), op.low.shape[0]);
    return check.finish();
  }
  static bool is_empty(const HyperGates& op) { return op.low.elements() == 0; }
  static void twin(const HyperGates& op) { hyper::twin(op); }
  static auto kernels() { return hyper::gates_kernels(); }
};

template <>
struct OpTraits<HyperMean> {
  static Device check(const HyperMean& op) {
    HyperChecker check(HyperMean::kName);
    const Dims stream =
        check.streams(check.read("logits", op.logits).dtype(kFloatTypes), "logits", op.logits);
    check.streams(check.read("normed", op.normed).dtype(kFloatTypes).shape(op.logits.shape), "normed",
                  op.normed);
    check_wide(check.written("out", op.out), kFloatTypes, stream);
    return check.finish();
  }
  static bool is_empty(const HyperMean& op) { return op.out.elements() == 0; }
  static void twin(const HyperMean& op) { hyper::twin(op); }
  static auto kernels() { return hyper::mean_kernels(); }
};

SAMEBITS_DEFINE_OP(HyperInject);
SAMEBITS_DEFINE_OP(HyperMix);
SAMEBITS_DEFINE_OP(HyperGates);
SAMEBITS_DEFINE_OP(HyperMean);

}  // namespace samebits
