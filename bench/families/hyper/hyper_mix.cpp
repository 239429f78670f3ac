// A mix in the middle of a model. Every launch has its own weights, and takes the same streams.
#include <fmt/core.h>

#include "bench/cases.hpp"
#include "samebits/hyper_connections.hpp"

namespace samebits::bench {
namespace {

// Qwen3.8-Flash-Next's.
constexpr std::int64_t kWidth = 2560;
constexpr std::int64_t kRank = 320;
constexpr std::int64_t kDepth = kHyperStreams * kWidth;

Problem make(Pools& pools, std::int64_t rows) {
  constexpr std::int64_t kWeights = (2 * kRank + kHyperStreams) * kDepth;
  const Rotation rotation = Rotation::of_weights(2 * kWeights);
  const auto weights = [&](const Dims& shape) {
    return pools.random(DType::bf16, shape, rotation.copies, {0, 0.02F});
  };
  const Copies down = weights({kRank + kHyperStreams, kDepth});
  const Copies up = weights({kDepth, kRank});
  const Dims streams{rows, kHyperStreams, kWidth};
  const HyperMix shared{.streams = pools.scratch(DType::f32, streams)[0],
                        .norm_weight = pools.random(DType::f32, {kHyperStreams, kWidth})[0],
                        .out = pools.scratch(DType::bf16, {rows, kWidth})[0],
                        .y = pools.random(DType::f32, {rows, kWidth})[0],
                        .injection = pools.random(DType::f32, {rows, kHyperStreams})[0],
                        .next_injection = pools.scratch(DType::f32, {rows, kHyperStreams})[0],
                        .constant_weights = true};
  Outputs outputs{.written = {shared.streams, shared.out, *shared.next_injection}};
  outputs.updated.emplace_back(pools.random(DType::f32, streams)[0], shared.streams);
  const Work work{.bytes = 2.0 * kWeights + (8.0 * kDepth + 6.0 * kWidth) * rows,
                  .flops = 2.0 * kWeights * rows};
  return make_problem(pools, rotation, work, outputs, [=](int copy) {
    HyperMix op = shared;
    op.down = down[copy].slice(0, 0, kRank);
    op.inject = down[copy].slice(0, kRank, kHyperStreams);
    op.up = up[copy];
    return op;
  });
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const int rows : {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096}) {
    list.push_back({.family = "hyper_mix",
                    .name = fmt::format("hyper_mix/m{}_h{}_r{}", rows, kWidth, kRank),
                    .make = [=](Pools& pools) { return make(pools, rows); }});
  }
  return list;
}

const Registration kCases(HyperMix::kName, cases);

}  // namespace
}  // namespace samebits::bench
