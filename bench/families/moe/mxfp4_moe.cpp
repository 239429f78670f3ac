// mxfp4_moe at the sizes of the benchmarked exl3_moe cases.
#include <fmt/core.h>

#include <numeric>

#include "bench/cases.hpp"
#include "bench/families/moe/routes.hpp"
#include "bench/samples.hpp"
#include "ops/moe/mxfp4/op.hpp"

namespace samebits::bench {
namespace {

// The first token, through a layer of just its own experts.
bool matches_twin(const Mxfp4Moe& op, const std::vector<std::int32_t>& routes) {
  const std::vector<std::int64_t> experts(routes.begin(), routes.begin() + kSlots);
  std::vector<std::int32_t> ids(kSlots);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<Tensor> kept;
  const auto own = [&](const TensorView& all) {
    kept.push_back(gather_rows(all.reshape({all.shape[0], all.shape[1] * all.shape[2]}), experts));
    return kept.back().view().reshape({kSlots, all.shape[1], all.shape[2]});
  };
  const Tensor expected(op.tokens.out.dtype, {1, op.tokens.out.shape[1]});
  run(Mxfp4Moe{
      .tokens = {gather_rows(op.tokens.x, {0}), TensorView::packed(ids.data(), DType::i32, {1, kSlots}),
                 gather_rows(op.tokens.weights, {0}), expected},
      .gate = {own(op.gate.codes), own(op.gate.scales)},
      .up = {own(op.up.codes), own(op.up.scales)},
      .down = {own(op.down.codes), own(op.down.scales)}});
  return same_bytes(gather_rows(op.tokens.out, {0}), expected);
}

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
  Problem problem = rerouted(pools, rotation, work, first, experts);
  problem.matches_twin = [=] { return matches_twin(first, routes_of(1, experts, 1)); };
  return problem;
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const moe::Sizes& sizes : {moe::Sizes{.experts = 256, .hidden = 2048, .intermediate = 512},
                                  moe::Sizes{.experts = 64, .hidden = 4096, .intermediate = 2048}}) {
    for (const std::int64_t tokens : {1, 4, 16, 64, 128, 256, 512, 1024, 3072}) {
      list.push_back({.family = "mxfp4_moe",
                      .name = fmt::format("mxfp4_moe/t{}_h{}_i{}_e{}_top{}", tokens, sizes.hidden,
                                          sizes.intermediate, sizes.experts, kSlots),
                      .benchmarked = tokens <= 64 || tokens == 3072,
                      .make = [=](Pools& pools) { return make(pools, tokens, sizes); }});
    }
  }
  return list;
}

const Registration kCases(Mxfp4Moe::kName, cases);

}  // namespace
}  // namespace samebits::bench
