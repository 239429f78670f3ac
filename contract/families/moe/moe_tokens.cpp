#include "families/moe/moe_tokens.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

namespace samebits::contract {
namespace {

void fill_ids(const MoeShape& shape, const TensorView& view, const Draw& draw) {
  std::vector<std::int32_t> experts(shape.experts);
  std::iota(experts.begin(), experts.end(), 0);
  for (std::int64_t route = 0; route < view.elements(); ++route) {
    const std::uint64_t bits = random_bits(draw.seed, route);
    const std::int64_t turn = route % shape.top % shape.experts;
    std::swap(experts[turn], experts[turn + (bits >> 8) % (shape.experts - turn)]);
    std::int64_t id = experts[turn];
    if (shape.routes == Routes::skewed && bits % 2 == 0) id = (draw.number + 1) % shape.experts;
    if (shape.routes == Routes::awkward) {
      if (bits % 8 < 3) id = std::array<std::int64_t, 3>{-1, shape.experts, shape.experts - 1}.at(bits % 8);
      if (route / shape.top == 2) id = -1;
    }
    view.as<std::int32_t>()[route] = static_cast<std::int32_t>(id);
  }
}

}  // namespace

std::string MoeShape::name() const {
  return fmt::format("t{}_h{}_i{}_e{}_top{}", tokens, hidden, intermediate, experts, top);
}

std::vector<Operand> moe_operands(const MoeShape& shape) {
  const Dims rows{shape.tokens, shape.hidden};
  const Dims choices{shape.tokens, shape.top};
  Operand x = input("x", shape.x, rows);
  if (shape.non_finite) x = x.with({{shape.hidden + 3, kNan}});
  Operand weights = input("weights", DType::f32, choices, bell(0.1F, 0.3F));
  if (shape.routes == Routes::awkward && shape.tokens > 2) weights = weights.with({{2 * shape.top, kNan}});
  std::vector<Operand> operands{
      x, weights, output("out", shape.out, rows),
      input("ids", DType::i32, choices,
            [shape](const TensorView& view, const Draw& draw) { fill_ids(shape, view, draw); })};
  if (shape.adds) operands[2].fill = bell(10.0F);
  if (shape.shared) operands.push_back(input("shared", *shape.shared, rows));
  if (shape.shared_gate) operands.push_back(input("shared_gate", shape.x, {shape.tokens, 1}));
  if (shape.unaligned) {
    for (Operand& operand : operands) operand = operand.spaced(3, 1);
  }
  if (shape.captures) {
    const std::int64_t slots = shape.top * shape.pieces;
    operands.push_back(output("fc1", DType::f32, {shape.tokens, slots, 2 * shape.intermediate}));
    operands.push_back(output("activated", DType::f32, {shape.tokens, slots, shape.intermediate}));
    operands.push_back(output("fc2", DType::f32, {shape.tokens, slots, shape.hidden}));
  }
  for (Operand& operand : operands) operand = operand.by_row();
  return operands;
}

MoeTokens bind_tokens(const MoeShape& shape, const Views& views) {
  return {.x = views["x"],
          .ids = views["ids"],
          .weights = views["weights"],
          .out = views["out"],
          .activation = {.kind = shape.activation, .limit = 1.0F},  // Low enough to be reached.
          .shared = views.find(shape.adds ? "out" : "shared"),
          .shared_gate = views.find("shared_gate"),
          .capacity = shape.capacity,
          .captures = {views.find("fc1"), views.find("activated"), views.find("fc2")}};
}

}  // namespace samebits::contract
