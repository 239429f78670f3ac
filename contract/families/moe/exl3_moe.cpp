#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/has_cuda.hpp"
#include "families/families.hpp"
#include "families/gemm/exl3_cases.hpp"
#include "families/moe/exl3_moe_tiles.hpp"
#include "families/moe/moe_tokens.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "ops/moe/exl3/op.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using enum Exl3Codebook;
using enum Activation::Kind;
using exl3_moe::kProjections;
using exl3_moe::TableEntry;

enum class Size : std::uint8_t { small, plain, sampled };

struct Shape {
  Exl3Codebook codebook;
  std::vector<int> half_bits;  // The layers take turns at these.
  MoeShape tokens;
  Size size = Size::plain;
  bool bias = false;

  [[nodiscard]] std::int64_t padded_hidden() const { return round_up(tokens.hidden, exl3::kHadamardSize); }
};

std::vector<Shape> all_shapes() {
  const std::vector<int> mixed{6, 8};
  return {
      {mul1, mixed, {5, 256, 128, 4, 2}, Size::small},
      {mcg,
       {8, 6, 6, 10},
       {.tokens = 45,
        .hidden = 200,
        .intermediate = 384,
        .experts = 3,
        .top = 3,
        .x = f16,
        .out = bf16,
        .routes = Routes::awkward,
        .shared = bf16,
        .shared_gate = true},
       Size::small,
       true},
      {mcg, mixed, {1, 512, 256, 16, 8, bf16, bf16}},
      {mul1, {8}, {21, 512, 256, 4, 3}},
      // Every width, in one launch.
      {mul1, {2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16}, {16, 384, 128, 8, 8, f32, f16}},
      {three_inst,
       {2, 4, 6, 8, 10, 12, 14, 16},
       {.tokens = 43,
        .hidden = 128,
        .intermediate = 384,
        .experts = 8,
        .top = 3,
        .activation = gelu,
        .shared = f32}},
      // Several blocks of every height for one expert, and none for others.
      {mul1,
       mixed,
       {.tokens = 300,
        .hidden = 256,
        .intermediate = 128,
        .experts = 9,
        .top = 2,
        .routes = Routes::skewed,
        .activation = gelu_tanh}},
      // Blocks of about 90 and 110 rows, and segments of five k-blocks.
      {mcg,
       mixed,
       {.tokens = 120, .hidden = 1280, .intermediate = 128, .experts = 4, .top = 3, .captures = false}},
      {mul1, mixed, {145, 128, 256, 4, 3}},
      // More routes than K is split for, and the most experts and slots.
      {mcg,
       mixed,
       {.tokens = 70,
        .hidden = 128,
        .intermediate = 128,
        .experts = 1024,
        .top = 16,
        .routes = Routes::awkward,
        .captures = false}},
      // So many routes that short tiles take them in parts, added to the output.
      {mul1,
       mixed,
       {.tokens = 520,
        .hidden = 256,
        .intermediate = 128,
        .experts = 29,
        .top = 16,
        .adds = true,
        .captures = false}},
      // Pieces that several blocks pack, and that are added in lanes.
      {mul1,
       mixed,
       {.tokens = 343,
        .hidden = 256,
        .intermediate = 256,
        .experts = 3,
        .top = 3,
        .out = bf16,
        .routes = Routes::awkward,
        .shared = f32,
        .shared_gate = true,
        .captures = false,
        .pieces = 2},
       Size::plain,
       true},
      // FC1 activates several tiles in each block, the last of them half as wide, and pieces of different
      // sizes.
      {mul1,
       mixed,
       {.tokens = 150,
        .hidden = 128,
        .intermediate = 384,
        .experts = 80,
        .top = 4,
        .routes = Routes::skewed,
        .activation = gelu,
        .captures = false}},
      {mcg,
       {6, 8, 8, 6, 12},
       {.tokens = 140,
        .hidden = 128,
        .intermediate = 640,
        .experts = 3,
        .top = 3,
        .captures = false,
        .pieces = 3},
       Size::plain,
       true},
      // Pieces of different sizes, and a call in parts.
      {mcg,
       {6, 8, 8, 6, 12},
       {.tokens = 33,
        .hidden = 384,
        .intermediate = 640,
        .experts = 3,
        .top = 3,
        .routes = Routes::awkward,
        .capacity = 15,
        .pieces = 3},
       Size::plain,
       true},
      {mul1,
       mixed,
       {.tokens = 19,
        .hidden = 131,
        .intermediate = 256,
        .experts = 5,
        .top = 2,
        .x = f32,
        .out = f16,
        .activation = clamped_swiglu,
        .shared = f16,
        .shared_gate = true,
        .unaligned = true,
        .non_finite = true},
       Size::plain,
       true},
      // A few tokens, with all of that, and segments that end within a transform's block.
      {mcg,
       {6, 8, 8, 6, 12},
       {.tokens = 7,
        .hidden = 328,
        .intermediate = 640,
        .experts = 3,
        .top = 3,
        .out = bf16,
        .routes = Routes::awkward,
        .shared = f16,
        .shared_gate = true,
        .unaligned = true,
        .non_finite = true,
        .pieces = 3},
       Size::plain,
       true},
      {three_inst, {2, 4, 6, 8, 10, 12, 14, 16}, {2, 2176, 128, 8, 8}},
      // FC1 gathers rows that end within a transform's block: a few, with a NaN, and then many, in parts.
      {mcg,
       mixed,
       {.tokens = 13,
        .hidden = 328,
        .intermediate = 384,
        .experts = 5,
        .top = 3,
        .x = f16,
        .routes = Routes::awkward,
        .captures = false,
        .non_finite = true},
       Size::small},
      {mul1,
       mixed,
       {.tokens = 230,
        .hidden = 200,
        .intermediate = 384,
        .experts = 2,
        .top = 2,
        .x = f16,
        .captures = false,
        .capacity = 160},
       Size::small},
      // The benchmark's sizes.
      {mul1, mixed, {200, 2048, 512, 12, 4}, Size::sampled},
      {mcg, mixed, {140, 4096, 2048, 2, 2}, Size::sampled},
  };
}

// An expert's pieces are a whole, two fifths and a fifth of the intermediate size, and so on in turn.
std::vector<TableEntry> table_of(const Shape& shape) {
  const MoeShape& tokens = shape.tokens;
  std::vector<TableEntry> table;
  std::int64_t start = 0;
  for (std::size_t i = 0; std::ssize(table) < tokens.experts * tokens.pieces * kProjections; ++i) {
    const std::int64_t fifths = std::array{5, 2, 1}.at(i / kProjections % tokens.pieces % 3);
    const std::int64_t intermediate = round_up(tokens.intermediate * fifths / 5, exl3::kHadamardSize);
    const int half_bits = shape.half_bits[i % shape.half_bits.size()];
    table.push_back({static_cast<std::int32_t>(start), half_bits, static_cast<std::int32_t>(i % 5) - 1,
                     static_cast<std::int32_t>(intermediate)});
    start += shape.padded_hidden() * intermediate * half_bits / 16 / exl3_moe::kTrellisUnitBytes;
  }
  table.push_back({static_cast<std::int32_t>(start)});  // Marks the end.
  return table;
}

std::vector<Operand> operands_of(const Shape& shape) {
  const std::int64_t count = shape.tokens.experts * shape.tokens.pieces;
  const std::int64_t hidden = shape.padded_hidden();
  const std::int64_t intermediate = shape.tokens.intermediate;
  const std::vector<TableEntry> table = table_of(shape);
  std::vector<Operand> operands = moe_operands(shape.tokens);
  operands.insert(
      operands.end(),
      {input("trellises", i16, {table.back().start * exl3_moe::kTrellisUnitBytes / 2}, fill_trellis),
       input("table", i32, {count, kProjections, 4},
             [table](const TensorView& view, const Draw&) {
               std::copy(table.begin(), table.end() - 1, view.as<TableEntry>());
             }),
       input("hidden_scales", f16, {count, kProjections, hidden},
             bell(1 / std::sqrt(static_cast<float>(hidden)))),
       input("intermediate_scales", f16, {count, kProjections, intermediate})});
  if (shape.bias) operands.push_back(input("bias", f32, {count, 2 * intermediate + hidden}));
  return operands;
}

Exl3ExpertViews bind_experts(const Shape& shape, const Views& v) {
  return {v["trellises"], v["table"],     v["hidden_scales"],  v["intermediate_scales"],
          v.find("bias"), shape.codebook, shape.tokens.pieces, std::ranges::max(shape.half_bits)};
}

std::vector<Expectation> expectations_of(const Shape& shape, const Views& views) {
  const Exl3ExpertViews experts = bind_experts(shape, views);
  const auto linear = [&](int expert, int projection, const TensorView& x) {
    Exl3Linear op = exl3_moe::linear_of(experts, expert, projection);
    op.x = x;
    op.out.shape = {x.shape[0], projection == exl3_moe::kDown ? shape.tokens.hidden : op.svh.shape[0]};
    return exl3_expectation(op, false);
  };
  return moe_expectations(shape.tokens, views,
                          {[&](const MoeTokens& tokens) {
                             run(Exl3Moe{tokens, experts});
                           },
                           linear});
}

Case case_of(const Shape& shape) {
  Case result{.name = fmt::format("{}_{}", name_of(shape.codebook), shape.tokens.name()),
              .operands = operands_of(shape),
              .bind =
                  [shape](const Views& v) {
                    return Exl3Moe{bind_tokens(shape.tokens, v), bind_experts(shape, v)};
                  },
              .small = shape.size == Size::small};
  if (shape.size == Size::sampled) {
    result.samples = {result.sample_of({shape.tokens.tokens - 3, 3})};
  } else {
    result.reference = [shape](const Views& views) { return expectations_of(shape, views); };
  }
  return result;
}

template <void (*Launcher)(const Exl3Moe&, const Launch&)>
void by_launcher([[maybe_unused]] Exl3Moe op, [[maybe_unused]] Session& session) {
  if constexpr (kHasCuda) {
    Launcher(op, {.stream = session.stream(), .workspace = session.workspace(plan(op).workspace_bytes)});
  }
}

void drop_bias(Exl3Moe op, Session& session) {
  op.experts.bias.reset();
  session.run(op);
}

}  // namespace

Spec exl3_moe_spec() {
  constexpr const char* kPlain = "mul1_t21_h512_i256_e4_top3";
  constexpr const char* kWithExtras = "mcg_t45_h200_i384_e3_top3";
  Spec spec{Exl3Moe::kName,
            {},
            {{"the shared expert's gate dropped", Gate::accuracy, kWithExtras, drop_shared_gate<Exl3Moe>},
             {"the biases dropped", Gate::accuracy, kWithExtras, drop_bias},
             {"routes added by atomics", Gate::bits, kPlain, add_routes_by_atomics<Exl3Moe>, true},
             {"a tall tile with another K order", Gate::bits, kPlain,
              by_launcher<launch_unsegmented_tall_tiles>, true},
             {"a subtile reads its neighbour's expert", Gate::bits, kPlain,
              by_launcher<launch_8_row_tiles_of_neighbours>, true}},
            {{"8-row tiles", "", by_launcher<launch_8_row_tiles>, true, [](const Case&) { return true; }}}};
  for (const Shape& shape : all_shapes()) spec.cases.push_back(case_of(shape));
  spec.products = Products::sixteen_bit;
  return spec;
}

}  // namespace samebits::contract
