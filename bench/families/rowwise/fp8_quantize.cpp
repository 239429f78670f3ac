#include <fmt/core.h>

#include "bench/cases.hpp"
#include "bench/samples.hpp"
#include "samebits/fp8.hpp"

namespace samebits::bench {
namespace {

bool matches_twin(const Fp8Quantize& op) {
  const std::vector<std::int64_t> rows = sample_indices(op.x.shape[0], 32);
  const Tensor q(DType::e4m3, {std::ssize(rows), op.q.shape[1]});
  const Tensor scale(DType::f32, {std::ssize(rows), op.scale.shape[1]});
  run(Fp8Quantize{gather_rows(op.x, rows), q, scale});
  return same_bytes(gather_rows(op.q, rows), q) && same_bytes(gather_rows(op.scale, rows), scale);
}

Problem make(Pools& pools, std::int64_t m, std::int64_t k) {
  const Rotation rotation = Rotation::of_inputs(2 * m * k);
  const Copies x = pools.random(DType::bf16, {m, k}, rotation.copies);
  // One output for all launches would stay in L2, and hide the cost of writing it.
  const Copies q = pools.scratch(DType::e4m3, {m, k}, rotation.copies);
  const Copies scale = pools.scratch(DType::f32, {m, fp8_blocks(k)}, rotation.copies);
  const auto op_on = [=](int copy) { return Fp8Quantize{x[copy], q[copy], scale[copy]}; };
  Problem problem = make_problem(pools, rotation, {.bytes = 3.0 * m * k}, {{q[0], scale[0]}}, op_on);
  problem.matches_twin = [=] { return matches_twin(op_on(0)); };
  return problem;
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const int k : {2048, 4096, 7168, 12288}) {
    for (const int m : {1, 8, 32, 64, 128, 256, 512, 1024, 4096}) {
      list.push_back({.family = "fp8_quantize",
                      .name = fmt::format("fp8_quantize/m{}_k{}", m, k),
                      .benchmarked = k == 7168 && m >= 128 && m != 512,
                      .make = [=](Pools& pools) { return make(pools, m, k); }});
    }
  }
  return list;
}

const Registration kCases(Fp8Quantize::kName, cases);

}  // namespace
}  // namespace samebits::bench
