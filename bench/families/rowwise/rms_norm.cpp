// In a model the kernel before has just written a norm's input, so every launch takes the same one.
#include <fmt/core.h>

#include "bench/cases.hpp"
#include "samebits/norm.hpp"

namespace samebits::bench {
namespace {

constexpr int kHeadSize = 128;

// Heads are normalized in bf16, and wider rows are the residual stream with a delta.
Problem make(Pools& pools, std::int64_t rows, std::int64_t width) {
  const bool head = width == kHeadSize;
  RmsNorm op{.x = pools.random(head ? DType::bf16 : DType::f32, {rows, width})[0],
             .weight = pools.random(DType::bf16, {width})[0],
             .out = pools.scratch(DType::bf16, {rows, width})[0]};
  Outputs outputs{.written = {op.out}};
  if (!head) {
    const TensorView residual = pools.scratch(DType::f32, {rows, width})[0];
    outputs.written.push_back(residual);
    outputs.updated.emplace_back(op.x, residual);
    op.x = residual;
    op.delta = pools.random(DType::f32, {rows, width})[0];
  }
  return make_problem(pools, {}, {.bytes = (head ? 4.0 : 14.0) * rows * width}, outputs,
                      [=](int) { return op; });
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const int width : {kHeadSize, 1024, 2048, 4096, 7168}) {
    for (const int tokens : {1, 8, 32, 128, 256, 512, 1024, 4096}) {
      const int rows = width == kHeadSize ? 32 * tokens : tokens;
      list.push_back({.family = "rms_norm",
                      .name = fmt::format("rms_norm/m{}_d{}", rows, width),
                      .make = [=](Pools& pools) { return make(pools, rows, width); }});
    }
  }
  return list;
}

const Registration kCases(RmsNorm::kName, cases);

}  // namespace
}  // namespace samebits::bench
