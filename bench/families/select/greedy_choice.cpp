#include <fmt/core.h>

#include "bench/cases.hpp"
#include "samebits/sampling.hpp"

namespace samebits::bench {
namespace {

Problem make(Pools& pools, std::int64_t rows, std::int64_t vocabulary) {
  const std::int64_t bytes = 4 * rows * vocabulary;
  const Rotation rotation = Rotation::of_inputs(bytes);
  const Copies logits = pools.random(DType::f32, {rows, vocabulary}, rotation.copies);
  const TensorView ids = pools.scratch(DType::i32, {rows})[0];
  return make_problem(pools, rotation, {.bytes = static_cast<double>(bytes)}, {{ids}}, [=](int copy) {
    return GreedyChoice{logits[copy], ids};
  });
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const int vocabulary : {32000, 151936}) {
    for (const int rows : {1, 4, 8, 16, 32, 64, 128, 256, 1024}) {
      list.push_back({.family = "greedy_choice",
                      .name = fmt::format("greedy_choice/m{}_v{}", rows, vocabulary),
                      .make = [=](Pools& pools) { return make(pools, rows, vocabulary); }});
    }
  }
  return list;
}

const Registration kCases(GreedyChoice::kName, cases);

}  // namespace
}  // namespace samebits::bench
