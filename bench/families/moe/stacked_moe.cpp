// fp8_moe and bf16_moe at the sizes of Qwen3-30B-A3B, Qwen3.5-35B-A3B and DeepSeek-V3. No peer was timed on
// these, so they are only swept.
#include <fmt/core.h>

#include "bench/cases.hpp"
#include "bench/families/moe/routes.hpp"
#include "samebits/fp8.hpp"
#include "samebits/moe.hpp"

namespace samebits::bench {
namespace {

template <class Op>
Problem make(Pools& pools, std::int64_t tokens, std::int64_t experts, std::int64_t hidden,
             std::int64_t intermediate) {
  constexpr bool kFp8 = std::is_same_v<Op, Fp8Moe>;
  const auto projection = [&](std::int64_t n, std::int64_t k) -> StackedWeights {
    if (!kFp8) return {pools.random(DType::bf16, {experts, n, k})[0]};
    return {pools.random(DType::e4m3, {experts, n, k}, 1, kFp8Values)[0],
            pools.random(DType::f32, {experts, fp8_blocks(n), fp8_blocks(k)}, 1, kFp8Scales)[0]};
  };
  constexpr Gaussian kInput{0, 0.02F};  // Gates then have a deviation near 1, as in a model.
  const Op first{.tokens = {.x = pools.random(DType::bf16, {tokens, hidden}, 1, kInput)[0],
                            .weights = pools.random(DType::f32, {tokens, kSlots}, 1, kFp8Scales)[0],
                            .out = pools.scratch(DType::f32, {tokens, hidden})[0],
                            .capacity = std::max(tokens, MoeTokens().capacity)},
                 .gate = projection(intermediate, hidden),
                 .up = projection(intermediate, hidden),
                 .down = projection(hidden, intermediate)};

  const std::int64_t expert_weights = 3 * hidden * intermediate;
  const Work work{experts_used(tokens, experts) * expert_weights * (kFp8 ? 1 : 2),
                  2.0 * tokens * kSlots * expert_weights, kFp8 ? kPeak8Bit : kPeak16Bit};
  const Rotation rotation = Rotation::of_weights(static_cast<std::int64_t>(work.bytes));
  return rerouted(pools, rotation, work, first, experts);
}

template <class Op>
std::vector<Case> cases() {
  constexpr bool kFp8 = std::is_same_v<Op, Fp8Moe>;
  const char* op = kFp8 ? "fp8_moe" : "bf16_moe";
  std::vector<Case> list;
  const auto add = [&](const char* family, std::int64_t tokens, std::int64_t experts, std::int64_t hidden,
                       std::int64_t intermediate) {
    list.push_back(
        {.family = family,
         .name = fmt::format("{}/t{}_e{}_h{}_i{}", op, tokens, experts, hidden, intermediate),
         .make = [=](Pools& pools) { return make<Op>(pools, tokens, experts, hidden, intermediate); }});
  };
  for (const std::int64_t tokens :
       {1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192})
    add(op, tokens, 128, 2048, 768);
  if constexpr (kFp8) {
    for (const std::int64_t tokens : {1, 4, 16, 64, 256, 1024, 2048, 4096})
      add(kHybridShapes, tokens, 256, 2048, 512);
  }
  // Wide experts, of which a rank holds a few.
  for (const std::int64_t tokens : {1, 16, 64, 128, 256, 512, 1024, 4096}) add(op, tokens, 32, 7168, 2048);
  return list;
}

const Registration kFp8Cases(Fp8Moe::kName, cases<Fp8Moe>);
const Registration kDenseCases(DenseMoe::kName, cases<DenseMoe>);

}  // namespace
}  // namespace samebits::bench
