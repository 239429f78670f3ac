// The products by head of DeepSeek-V3, GLM-5 and DeepSeek-V4.
#include <fmt/core.h>

#include "bench/cases.hpp"
#include "samebits/dense.hpp"

namespace samebits::bench {
namespace {

Problem make(Pools& pools, std::int64_t rows, const Dims& weights) {
  const Rotation rotation = Rotation::of_weights(2 * weights.product());
  const TensorView a = pools.random(DType::bf16, {rows, weights[0], weights[2]})[0];
  const Copies b = pools.random(DType::bf16, weights, rotation.copies);
  const TensorView out = pools.scratch(DType::bf16, {rows, weights[0], weights[1]})[0];
  const auto count = static_cast<double>(weights.product());
  return make_problem(pools, rotation, {.bytes = 2 * count, .flops = 2 * count * static_cast<double>(rows)},
                      {{out}}, [=](int copy) {
                        return HeadGemm{a, b[copy], out};
                      });
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const Dims& weights :
       {Dims{128, 512, 128}, {128, 128, 512}, {64, 512, 192}, {64, 256, 512}, {8, 1024, 4096}}) {
    for (const int rows : {16, 64, 128, 256, 1024, 4096}) {
      list.push_back(
          {.family = "head_gemm",
           .name = fmt::format("head_gemm/m{}_h{}_n{}_k{}", rows, weights[0], weights[1], weights[2]),
           .make = [=](Pools& pools) { return make(pools, rows, weights); }});
    }
  }
  return list;
}

const Registration kCases(HeadGemm::kName, cases);

}  // namespace
}  // namespace samebits::bench
