#include "reference/top_k.hpp"

#include <fmt/core.h>

#include "families/families.hpp"
#include "families/select/top_k_scores.hpp"
#include "numerics/rank.hpp"
#include "samebits/top_k.hpp"

namespace samebits::contract {
namespace {

using enum DType;

struct Shape {
  DType dtype;
  std::int64_t rows;
  std::int64_t width;
  std::int64_t chosen;
  // Rows take them in turn, and take the next in the next draw. If empty, the call has no lengths.
  std::vector<std::int32_t> lengths;
  std::int64_t shift = 0;  // Off a 16-byte boundary.

  [[nodiscard]] std::int32_t length(std::int64_t row, const Draw& draw) const {
    return lengths.empty() ? static_cast<std::int32_t>(width) : lengths[(row + draw.number) % lengths.size()];
  }
};

std::vector<Expectation> expectations(const Views& v) {
  Expectation indices{"indices"};
  for (std::int64_t row = 0; row < v["scores"].shape[0]; ++row) {
    const std::int64_t length =
        v.find("lengths") ? v["lengths"].as<std::int32_t>()[row] : v["scores"].shape[1];
    for (const int index :
         reference::top_k(values_of(v["scores"].slice(0, row, 1)), length, v["indices"].shape[1]))
      indices.exact.push_back(index);
  }
  return {indices};
}

Case case_of(const Shape& shape) {
  const Fill scores = [=](const TensorView& view, const Draw& draw) {
    for (std::int64_t row = 0; row < shape.rows; ++row)
      fill_hard_scores(view.slice(0, row, 1), row, shape.length(row, draw), random_bits(draw.seed, row));
  };
  // Poison would pass for the -1 that a short row must be given.
  const Fill stale = integers([](std::int64_t, const Draw&) { return -2; });
  Case result{
      .name = fmt::format("{}_n{}_k{}", to_string(shape.dtype), shape.width, shape.chosen),
      .operands =
          {input("scores", shape.dtype, {shape.rows, shape.width}, scores).by_row().spaced(8, shape.shift),
           state("indices", i32, {shape.rows, shape.chosen}, stale).by_row().spaced(3, 1)},
      .bind =
          [](const Views& v) {
            return TopK{v["scores"], v["indices"], v.find("lengths")};
          },
      .reference = expectations,
      .small = shape.rows * shape.width < 400'000};
  if (!shape.lengths.empty()) {
    const Fill lengths =
        integers([=](std::int64_t row, const Draw& draw) { return shape.length(row, draw); });
    result.operands.push_back(input("lengths", i32, {shape.rows}, lengths).by_row());
  }
  return result;
}

// Runs the op on f32 scores of which change(row) has rewritten each row.
void run_changed(TopK op, Session& session, void (*change)(std::span<float>)) {
  const Tensor scores(f32, op.scores.shape);
  session.copy(op.scores, scores);
  const std::int64_t width = op.scores.shape[1];
  for (std::int64_t row = 0; row < op.scores.shape[0]; ++row)
    change(std::span(scores.as<float>() + row * width, width));
  op.scores = session.scratch(f32, op.scores.shape);
  session.copy(scores, op.scores);
  session.run(op);
}

// A selector that keeps the first 2304 scores of a bucket of leading bits for refining, and loses the rest.
void overflow_candidates(TopK op, Session& session) {
  run_changed(op, session, [](std::span<float> row) {
    std::array<int, 2048> in_bucket{};
    for (float& score : row) {
      if (++in_bucket.at(rank_of(score) >> 21) > 2304) score = -kInfinity;
    }
  });
}

// The ramp is lost in every score but zero.
void break_ties_upward(TopK op, Session& session) {
  run_changed(op, session, [](std::span<float> row) {
    for (std::size_t i = 0; i < row.size(); ++i) row[i] += static_cast<float>(i) * 0x1p-140F;
  });
}

void order_zeros_by_sign(TopK op, Session& session) {
  run_changed(op, session, [](std::span<float> row) {
    for (float& score : row) score = score == 0 && std::signbit(score) ? -0x1p-149F : score;
  });
}

void order_nans_by_sign(TopK op, Session& session) {
  run_changed(op, session, [](std::span<float> row) {
    for (float& score : row) score = std::isnan(score) && std::signbit(score) ? -kInfinity : score;
  });
}

void leave_the_rest_unfilled(TopK op, Session& session) {
  op.indices = op.indices.slice(1, 0, op.scores.shape[1]);
  session.run(op);
}

void ignore_lengths(TopK op, Session& session) {
  op.lengths.reset();
  session.run(op);
}

void bake_lengths(TopK op, Session& session) {
  if (op.lengths) op.lengths = session.snapshot(*op.lengths);
  session.run(op);
}

}  // namespace

Spec top_k_spec() {
  Spec spec{
      .op = TopK::kName,
      .faults = {{"a candidate buffer that overflows", Gate::accuracy, "f32_n4104_k512", overflow_candidates},
                 {"ties to the higher index", Gate::bits, "f32_n4104_k512", break_ties_upward},
                 {"-0 below +0", Gate::accuracy, "f32_n4104_k512", order_zeros_by_sign},
                 {"NaN ordered by its sign", Gate::accuracy, "f32_n4104_k512", order_nans_by_sign},
                 {"a short row left unfilled", Gate::bits, "f32_n33_k40", leave_the_rest_unfilled},
                 {"lengths ignored", Gate::bits, "f32_n4104_k512", ignore_lengths},
                 {"lengths baked into the graph", Gate::graphs, "f32_n4104_k512", bake_lengths}}};
  // The kernels' tiles hold 2048, 4096 or 8192 scores, and their clusters 8192 to 65536. No count of lengths
  // is a multiple of the count of kinds, so each kind of row meets different lengths.
  const std::vector<Shape> shapes{
      {f32, 11, 1, 1, {}},
      {f32, 11, 33, 40, {}},
      {f32, 44, 301, 1, {301, 2, 1, 0, 300}, 1},
      {f32,
       176,
       4104,
       512,
       {-3, 0, 1, 511, 512, 513, 540, 2047, 2048, 2049, 2304, 2305, 4095, 4096, 4097, 5000}},
      {bf16, 22, 8200, 100, {8200, 8193, 2049}},
      {f16, 11, 4099, 2048, {}, 3},
      {f32, 44, 16392, 2048, {2048, 2049, 8191, 8192, 8193, 16383, 16384, 16385}},
      {f32, 11, 32779, 512, {32779, 32769, 12000}, 1},
      {f32,
       24,
       65544,
       512,
       {0, 1, 511, 512, 2048, 2304, 2305, 4096, 32767, 32768, 32769, 65535, 65536, 65537}},
      {f32, 3, TopK::kMaxScores, 2048, {TopK::kMaxScores, 70001, 300000}}};
  for (const Shape& shape : shapes) spec.cases.push_back(case_of(shape));
  return spec;
}

}  // namespace samebits::contract
