#include <fmt/core.h>

#include "families/families.hpp"
#include "reference/sampling.hpp"
#include "samebits/sampling.hpp"

namespace samebits::contract {
namespace {

constexpr std::int64_t kRows = 8;

// Rows with crowded ties, signed zeros, NaN, infinities, and the winner at the end.
void fill_hard_logits(const TensorView& logits, const Draw& draw) {
  const std::int64_t width = logits.shape[1];
  fill_random(logits, draw.seed);
  for (std::int64_t i = 0; i < width; ++i) {
    const float x = logits.as<float>()[i];
    const std::array<float, kRows> column{x,
                                          std::round(x),
                                          x < 2.5F ? -1 : (i % 3 == 0 ? 0.0F : -0.0F),
                                          x < 2.5F ? kNan : -kInfinity,
                                          -kNan,
                                          x < 2.5F ? -kNan : kInfinity,
                                          x - 10,
                                          static_cast<float>(i)};
    for (std::int64_t row = 0; row < kRows; ++row) logits.as<float>()[row * width + i] = column.at(row);
  }
}

std::vector<Expectation> expectations(const Views& views) {
  Expectation ids{"ids"};
  for (std::int64_t row = 0; row < kRows; ++row) {
    ids.exact.push_back(reference::greedy_choice(values_of(views["logits"].slice(0, row, 1))));
  }
  return {ids};
}

void skip_ragged_end(GreedyChoice op, Session& session) {
  op.logits = op.logits.slice(1, 0, op.logits.shape[1] / 1024 * 1024);
  session.run(op);
}

}  // namespace

Spec greedy_choice_spec() {
  Spec spec{.op = GreedyChoice::kName,
            .faults = {{"the ragged end skipped", Gate::bits, "v1025", skip_ragged_end}}};
  for (const std::int64_t width : {1, 33, 1024, 1025, 151936, 170001}) {
    spec.cases.push_back(
        {.name = fmt::format("v{}", width),
         .operands = {input("logits", DType::f32, {kRows, width}, fill_hard_logits).by_row().spaced(1),
                      output("ids", DType::i32, {kRows}).by_row()},
         .bind =
             [](const Views& v) {
               return GreedyChoice{v["logits"], v["ids"]};
             },
         .reference = expectations,
         .small = width < 2048});
  }
  return spec;
}

}  // namespace samebits::contract
