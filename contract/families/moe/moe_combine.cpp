#include "samebits/moe_combine.hpp"

#include <fmt/core.h>

#include "families/families.hpp"
#include "families/moe/moe_tokens.hpp"

namespace samebits::contract {
namespace {

using enum DType;

// `experts` counts the rows of `routes`.
std::vector<Expectation> expectations(const MoeShape& shape, const Views& views) {
  const std::vector<double> routes = values_of(views["routes"]);
  std::vector<double> by_slot;
  for (const double row : values_of(views["ids"])) {
    const bool live = row >= 0 && row < static_cast<double>(shape.experts);
    for (std::int64_t column = 0; column < shape.hidden; ++column)
      by_slot.push_back(live ? routes[static_cast<std::int64_t>(row) * shape.hidden + column] : kNan);
  }
  return {sum_of_routes(shape, bind_tokens(shape, views), by_slot)};
}

Case case_of(MoeShape shape) {
  shape.captures = false;
  std::vector<Operand> operands = moe_operands(shape);
  operands.push_back(input("routes", f32, {shape.experts, shape.hidden}).with({{1, -0.0F}}).spaced(4));
  return {.name = fmt::format("t{}_h{}_r{}_s{}", shape.tokens, shape.hidden, shape.experts, shape.top),
          .operands = operands,
          .bind =
              [](const Views& v) {
                return MoeCombine{v["routes"], v["ids"],         v["weights"],
                                  v["out"],    v.find("shared"), v.find("shared_gate")};
              },
          .reference = [shape](const Views& v) { return expectations(shape, v); },
          .small = shape.hidden < 1024};
}

// As an all-reduce would: each of two ranks adds its own slots, and then the sums are added.
void add_two_partial_sums(MoeCombine op, Session& session) {
  const std::int64_t half = op.rows.shape[1] / 2;
  const TensorView later = session.scratch(f32, op.out.shape);
  session.run(MoeCombine{op.routes, op.rows.slice(1, half, half), op.weights.slice(1, half, half), later});
  session.run(MoeCombine{op.routes, op.rows.slice(1, 0, half), op.weights.slice(1, 0, half), op.out, later});
}

void drop_the_gate(MoeCombine op, Session& session) {
  op.shared_gate.reset();
  session.run(op);
}

}  // namespace

Spec moe_combine_spec() {
  return {MoeCombine::kName,
          {case_of({9, 264, 0, 72, 8}), case_of({33, 2048, 0, 264, 8, bf16, bf16}),
           case_of({.tokens = 5, .hidden = 8, .experts = 3, .top = 1, .out = f16, .shared = f32}),
           case_of({3, 128, 0, 50, 128}),
           case_of({.tokens = 19,
                    .hidden = 136,
                    .experts = 40,
                    .top = 11,
                    .routes = Routes::awkward,
                    .shared = bf16,
                    .shared_gate = true,
                    .unaligned = true})},
          {{"each rank adds its own routes first", Gate::bits, "t9_h264_r72_s8", add_two_partial_sums},
           {"the shared expert's gate dropped", Gate::accuracy, "t19_h136_r40_s11", drop_the_gate}}};
}

}  // namespace samebits::contract
