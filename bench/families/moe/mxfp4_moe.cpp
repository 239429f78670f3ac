// mxfp4_moe at the sizes of the benchmarked exl3_moe cases. No peer was timed on it, so it is only swept.
#include <fmt/core.h>

#include "bench/cases.hpp"
#include "bench/families/moe/routes.hpp"
#include "ops/moe/mxfp4/op.hpp"

namespace samebits::bench {
namespace {

Problem make(Pools& pools, std::int64_t tokens, const moe::Sizes& sizes) {
  const std::int64_t experts = sizes.experts;
  const std::int64_t weights = 3 * sizes.hidden * sizes.intermediate;
  const Work work{experts_used(tokens, experts) * weights * (0.5 + 1.0 / kMxfp4Block),
                  2.0 * tokens * kSlots * weights};
  const Rotation rotation = Rotation::of_weights(static_cast<std::int64_t>(work.bytes));
  const auto projection = [&](std::int64_t n, std::int64_t k) -> Mxfp4Weights {
    constexpr std::uint8_t kScale = 127 - 7;  // Gates then have a deviation near 1, as in a model.
    const TensorView bits = pools.random(DType::i16, {experts, n, k / 4})[0];
    const TensorView scales = pools.scratch(DType::u8, {experts, n, k / kMxfp4Block})[0];
    fill_bytes(scales, kScale);
    return {TensorView::packed(bits.data, DType::u8, {experts, n, k / 2}, bits.device), scales};
  };
  const Mxfp4Moe first{.tokens = {.x = pools.random(DType::bf16, {tokens, sizes.hidden})[0],
                                  .weights = pools.random(DType::f32, {tokens, kSlots})[0],
                                  .out = pools.scratch(DType::bf16, {tokens, sizes.hidden})[0],
                                  .capacity = std::max(tokens, MoeTokens().capacity)},
                       .gate = projection(sizes.intermediate, sizes.hidden),
                       .up = projection(sizes.intermediate, sizes.hidden),
                       .down = projection(sizes.hidden, sizes.intermediate)};
  return rerouted(pools, rotation, work, first, experts);
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const moe::Sizes& sizes : {moe::Sizes{.experts = 256, .hidden = 2048, .intermediate = 512},
                                  moe::Sizes{.experts = 64, .hidden = 4096, .intermediate = 2048}}) {
    for (const std::int64_t tokens : {1, 4, 16, 64, 128, 256, 512, 1024, 3072}) {
      list.push_back({.family = "mxfp4_moe",
                      .name = fmt::format("mxfp4_moe/t{}_h{}_i{}_e{}_top{}", tokens, sizes.hidden,
                                          sizes.intermediate, sizes.experts, kSlots),
                      .make = [=](Pools& pools) { return make(pools, tokens, sizes); }});
    }
  }
  return list;
}

const Registration kCases(Mxfp4Moe::kName, cases);

}  // namespace
}  // namespace samebits::bench
