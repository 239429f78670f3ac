#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "reference/fp8_quantize.hpp"
#include "samebits/fp8.hpp"

namespace samebits::contract {
namespace {

using enum DType;

struct Shape {
  std::int64_t rows, columns;
  DType dtype;
  bool ue8m0 = false;
  std::int64_t gap = 0;
  std::int64_t offset = 0;
};

// Groups of very different sizes, one of zeros, and a NaN and an infinity in others.
void fill_groups(const TensorView& x, const Draw& draw) {
  const Tensor unit = random_tensor(f32, x.shape, draw.seed);
  const std::int64_t count = x.elements();
  const int binades = x.dtype == f16 ? 12 : 40;
  for (std::int64_t i = 0; i < count; ++i) {
    const auto exponent = static_cast<int>(random_bits(draw.seed, i / kFp8Block) % (2 * binades)) - binades;
    set_value(x, i, i < 2 * kFp8Block ? -0.0F : std::ldexp(unit.as<float>()[i], exponent));
  }
  set_value(x, count / 2, -kNan);
  set_value(x, count - 1, -kInfinity);
}

// The scale has two roundings, and the quotient a third. A block with a NaN or an infinity is all NaN.
std::vector<Expectation> expectations(const Views& views, std::int64_t block_rows, bool ue8m0) {
  std::vector<double> x = values_of(views["x"]);
  const std::int64_t columns = views["x"].shape[1];
  const auto block_of = [&](std::int64_t i) {
    return i / columns / block_rows * fp8_blocks(columns) + i % columns / kFp8Block;
  };
  std::vector<double> scale = reference::fp8_quantize(x, columns, block_rows, ue8m0).scale;
  for (std::int64_t i = 0; i < std::ssize(x); ++i) {
    if (!std::isfinite(x[i])) scale[block_of(i)] = kNan;
  }
  for (std::int64_t i = 0; i < std::ssize(x); ++i) x[i] /= scale[block_of(i)];
  return {{"scale", scale, relative_bound(scale, kF32Roundoff)},
          {"q", x, relative_bound(x, 4 * kF32Roundoff)}};
}

template <class Op>
std::vector<Case> cases_of(std::int64_t block_rows, const std::vector<Shape>& shapes) {
  constexpr std::int64_t kMaxReferenceElements = 300'000;
  std::vector<Case> cases;
  for (const Shape& shape : shapes) {
    const auto& [rows, columns, dtype, ue8m0, gap, offset] = shape;
    const bool checked = rows * columns <= kMaxReferenceElements;
    cases.push_back(
        {.name = fmt::format("m{}_k{}_{}{}", rows, columns, to_string(dtype), gap > columns ? "_far" : ""),
         .operands = {input("x", dtype, {rows, columns}, checked ? Fill(fill_groups) : bell())
                          .by_row()
                          .spaced(gap, offset),
                      output("q", e4m3, {rows, columns}).by_row().spaced(gap, offset),
                      output("scale", f32, {ceil_div(rows, block_rows), fp8_blocks(columns)})
                          .by_row(0, block_rows)
                          .spaced(std::min<std::int64_t>(gap, 1))},
         .bind =
             [shape](const Views& v) {
               return Op{v["x"], v["q"], v["scale"], shape.ue8m0};
             },
         .small = checked && gap <= columns});
    if (checked)
      cases.back().reference = [=](const Views& v) { return expectations(v, block_rows, shape.ue8m0); };
  }
  return cases;
}

void ignore_ue8m0(Fp8Quantize op, Session& session) {
  op.ue8m0 = false;
  session.run(op);
}

void skip_short_group(Fp8Quantize op, Session& session) {
  const std::int64_t groups = op.x.shape[1] / kFp8Block;
  session.run(Fp8Quantize{op.x.slice(1, 0, groups * kFp8Block), op.q.slice(1, 0, groups * kFp8Block),
                          op.scale.slice(1, 0, groups), op.ue8m0});
}

// The second half of each block of rows finds its own maximum.
void quantize_half_blocks(Fp8QuantizeWeight op, Session& session) {
  constexpr std::int64_t kHalf = kFp8Block / 2;
  session.run(op);
  session.run(Fp8QuantizeWeight{op.weight.slice(0, kHalf, kHalf), op.q.slice(0, kHalf, kHalf),
                                session.scratch(f32, {1, op.scale.shape[1]}), op.ue8m0});
}

}  // namespace

Spec fp8_quantize_spec() {
  return {Fp8Quantize::kName,
          cases_of<Fp8Quantize>(1, {{67, 640, bf16, true},
                                    {67, 640, f32},
                                    {33, 264, f16, false, 16, 8},
                                    {20, 128, f16, true},
                                    {21, 301, f32, true, 3, 1},
                                    {9, 129, bf16},
                                    {700, 1, f16},
                                    {1, 7168, bf16},
                                    {1024, 7168, bf16},
                                    {300, 18432, bf16, true},
                                    {520, 264, bf16, false, std::int64_t{1} << 22}}),
          {{"scales not rounded up to powers of two", Gate::accuracy, "m67_k640_bf16", ignore_ue8m0},
           {"the short last group skipped", Gate::memory, "m33_k264_f16", skip_short_group}}};
}

Spec fp8_quantize_weight_spec() {
  return {Fp8QuantizeWeight::kName,
          cases_of<Fp8QuantizeWeight>(kFp8Block, {{300, 392, bf16, false, 16, 8},
                                                  {300, 392, f16, true},
                                                  {257, 256, f32},
                                                  {129, 301, f32, true, 3, 1},
                                                  {127, 383, bf16},
                                                  {260, 129, f16},
                                                  {576, 7168, bf16},
                                                  {2112, 2048, bf16, true}}),
          {{"a maximum over half a block", Gate::bits, "m576_k7168_bf16", quantize_half_blocks}}};
}

}  // namespace samebits::contract
