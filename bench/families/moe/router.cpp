#include "samebits/router.hpp"

#include <fmt/core.h>

#include "bench/cases.hpp"
#include "bench/samples.hpp"

namespace samebits::bench {
namespace {

bool matches_twin(const Route& op) {
  const std::vector<std::int64_t> rows = sample_indices(op.logits.shape[0], 256);
  const Tensor weights(DType::f32, {std::ssize(rows), op.ids.shape[1]});
  const Tensor ids(DType::i32, weights.view().shape);
  run(Route{gather_rows(op.logits, rows), weights, ids});
  return same_bytes(gather_rows(op.weights, rows), weights) && same_bytes(gather_rows(op.ids, rows), ids);
}

// Renormalised softmax of bf16 logits. Like vLLM's kernel, it writes token_expert_indices too.
Problem make(Pools& pools, std::int64_t tokens, std::int64_t experts, std::int64_t chosen) {
  const Rotation rotation = Rotation::of_inputs(2 * tokens * experts);
  const Copies logits = pools.random(DType::bf16, {tokens, experts}, rotation.copies);
  const Copies weights = pools.scratch(DType::f32, {tokens, chosen}, rotation.copies);
  const Copies ids = pools.scratch(DType::i32, {tokens, chosen}, rotation.copies);
  const Copies indices = pools.scratch(DType::i32, {tokens, chosen}, rotation.copies);
  const auto op_on = [=](int copy) {
    return Route{.logits = logits[copy],
                 .weights = weights[copy],
                 .ids = ids[copy],
                 .token_expert_indices = indices[copy]};
  };
  Problem problem =
      make_problem(pools, rotation, {.bytes = 2.0 * tokens * experts}, {{weights[0], ids[0]}}, op_on);
  problem.matches_twin = [=] { return matches_twin(op_on(0)); };
  return problem;
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const auto& shape : {std::pair(512, 10), std::pair(256, 8), std::pair(128, 8)}) {
    for (const int tokens : {1, 16, 256, 1024, 4096}) {
      list.push_back({.family = "router",
                      .name = fmt::format("router/t{}_e{}_top{}", tokens, shape.first, shape.second),
                      .benchmarked = shape.first != 128 && tokens != 1024,
                      .make = [=](Pools& pools) { return make(pools, tokens, shape.first, shape.second); }});
    }
  }
  list.push_back({.family = kHybridShapes, .name = "router/t8192_e512_top10", .make = [](Pools& pools) {
                    return make(pools, 8192, 512, 10);
                  }});
  return list;
}

const Registration kCases(Route::kName, cases);

}  // namespace
}  // namespace samebits::bench
