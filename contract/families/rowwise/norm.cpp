#include "reference/norm.hpp"

#include <fmt/core.h>

#include <cmath>

#include "families/add.hpp"
#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "samebits/norm.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr float kEpsilon = 1e-6F;
constexpr std::int64_t kLongRow = 16384;

std::vector<Expectation> expectations(const Views& views) {
  std::vector<double> x = values_of(views["x"]);
  const std::vector<double> weight = values_of(views["weight"]);
  const std::int64_t width = views["x"].shape[-1];
  const bool has_delta = views.find("delta").has_value();
  if (has_delta) {
    const std::vector<double> delta = values_of(views["delta"]);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] += delta[i];
  }
  // The square root halves the error of a chain of 8, the tree, the mean and epsilon.
  const double tree = std::ceil(std::log2(ceil_div(width, 8)));
  const double roundings = (8 + tree + 2) / 2 + 4 + (has_delta ? 2 : 0);
  Expectation out{"out", reference::rms_norm(x, weight, width, kEpsilon)};
  out.bound = relative_bound(out.exact, roundings * kF32Roundoff);
  for (std::int64_t first = 0; first < std::ssize(x) && width == kLongRow; first += width) {
    double sum = 0;
    for (std::int64_t i = 0; i < width; ++i) sum = add_in_16_bits(sum, x[first + i] * x[first + i]);
    for (std::int64_t i = 0; i < width; ++i) {
      out.in_16_bits.push_back(x[first + i] * weight[i] / std::sqrt(sum / kLongRow + kEpsilon));
    }
  }
  if (!has_delta) return {out};
  return {out, {"x", x}};
}

Case case_of(std::string name, std::vector<Operand> operands, bool small) {
  return {.name = std::move(name),
          .operands = std::move(operands),
          .bind =
              [](const Views& v) {
                return RmsNorm{v["x"], v["weight"], v["out"], v.find("delta"), kEpsilon};
              },
          .reference = expectations,
          .small = small};
}

// The residual stream, with a NaN and an infinity in all but the longest rows.
Case with_delta(std::int64_t rows, std::int64_t width, DType dtype, DType out) {
  Operand x = state("x", f32, {rows, width}).by_row().spaced(8);
  if (width < kLongRow) x = x.with({{width, -kNan}, {4 * width - 1, kInfinity}});
  return case_of(fmt::format("m{}_d{}_delta", rows, width),
                 {x, input("delta", dtype, {rows, width}).by_row(), input("weight", dtype, {width}),
                  output("out", out, {rows, width}).by_row().spaced(16, 8)},
                 width <= 1024);
}

Case of_heads(const Dims& shape, int batch_axis, DType dtype, const Dims& weight) {
  return case_of(fmt::format("m{}_h{}_d{}", shape[0], shape[1], shape[2]),
                 {input("x", dtype, shape).by_row(batch_axis), input("weight", bf16, weight),
                  output("out", f32, shape).by_row(batch_axis)},
                 true);
}

void add_then_normalize(RmsNorm op, Session& session) {
  add(op.x, *op.delta, op.x, session);
  op.delta.reset();
  session.run(op);
}

// Many engines keep the residual stream in bf16.
void add_in_bf16_then_normalize(RmsNorm op, Session& session) {
  const TensorView sum = session.scratch(bf16, op.x.shape);
  add(op.x, *op.delta, sum, session);
  add(op.x, *op.delta, op.x, session);
  session.run(RmsNorm{.x = sum, .weight = op.weight, .out = op.out, .epsilon = op.epsilon});
}

void wrong_epsilon(RmsNorm op, Session& session) {
  op.epsilon = 1e-5F;
  session.run(op);
}

// Like a block size that changes with the row count, it moves only the last bits.
void other_bits_for_few_rows(RmsNorm op, Session& session) {
  if (op.x.shape[0] < 256) op.epsilon *= 1.5F;
  session.run(op);
}

}  // namespace

Spec rms_norm_spec() {
  const auto has_delta = [](const Case& shape) { return shape.name.ends_with("_delta"); };
  return {
      RmsNorm::kName,
      {with_delta(67, 1, bf16, f32), with_delta(67, 8, f16, f16), with_delta(67, 72, f32, f32),
       with_delta(67, 125, bf16, bf16), with_delta(67, 256, f16, f32), with_delta(5, 264, f32, bf16),
       with_delta(300, 576, bf16, f32), with_delta(5, 901, f16, f32), with_delta(70, 4096, bf16, bf16),
       with_delta(17, 7168, bf16, f32), with_delta(5, 8192, f16, f16), with_delta(5, 8200, f32, f32),
       with_delta(5, kLongRow, bf16, f32), with_delta(33, 2568, f32, f32), with_delta(9, 4096, f32, bf16),
       of_heads({23, 5, 128}, 0, bf16, {5, 128}), of_heads({3, 40, 64}, 1, f16, {64})},
      {{"a wrong epsilon", Gate::accuracy, "m300_d576_delta", wrong_epsilon},
       {"other bits below 256 rows", Gate::invariance, "m300_d576_delta", other_bits_for_few_rows},
       {"a baseline that adds in bf16", Gate::replacement, "m300_d576_delta", add_in_bf16_then_normalize}},
      {{.name = "an addition, then the plain norm", .routine = add_then_normalize, .takes = has_delta}}};
}

}  // namespace samebits::contract
