// The fused ops, at the shapes of Qwen3-8B and Qwen3-30B-A3B. In a model the kernel before has just written
// their inputs, so every launch takes the same ones.
#include "samebits/fused.hpp"

#include <fmt/core.h>

#include <numeric>

#include "bench/cases.hpp"
#include "core/portable.hpp"
#include "samebits/fp8.hpp"

namespace samebits::bench {
namespace {

using enum DType;

constexpr int kHeads = 32;
constexpr int kHeadSize = 128;
constexpr int kPageSize = 16;

// Lends a tensor that the op both reads and writes.
TensorView updated(Pools& pools, DType dtype, const Dims& shape, Outputs& outputs) {
  const TensorView view = pools.scratch(dtype, shape)[0];
  outputs.written.push_back(view);
  outputs.updated.emplace_back(pools.random(dtype, shape)[0], view);
  return view;
}

Problem make_norm(Pools& pools, std::int64_t rows, std::int64_t width) {
  Outputs outputs;
  const RmsNormQuantize op{.x = updated(pools, f32, {rows, width}, outputs),
                           .weight = pools.random(bf16, {width})[0],
                           .q = pools.scratch(e4m3, {rows, width})[0],
                           .scale = pools.scratch(f32, {rows, fp8_blocks(width)})[0],
                           .delta = pools.random(f32, {rows, width})[0]};
  outputs.written.insert(outputs.written.end(), {op.q, op.scale});
  return make_problem(pools, {}, {.bytes = 13.0 * rows * width}, outputs, [=](int) { return op; });
}

Problem make_swiglu(Pools& pools, std::int64_t rows, std::int64_t width) {
  const TensorView both = pools.random(bf16, {rows, 2 * width})[0];
  const SwiGluQuantize op{.gate = both.slice(1, 0, width),
                          .up = both.slice(1, width, width),
                          .q = pools.scratch(e4m3, {rows, width})[0],
                          .scale = pools.scratch(f32, {rows, fp8_blocks(width)})[0]};
  return make_problem(pools, {}, {.bytes = 5.0 * rows * width}, {{op.q, op.scale}}, [=](int) { return op; });
}

Problem make_rope(Pools& pools, std::int64_t rows, std::int64_t kv_heads) {
  std::vector<std::int32_t> places(rows);
  std::iota(places.begin(), places.end(), 0);
  const Dims cache{ceil_div(rows, kPageSize), kPageSize, kv_heads, kHeadSize};
  Outputs outputs;
  const TensorView qkv = updated(pools, bf16, {rows, kHeads + 2 * kv_heads, kHeadSize}, outputs);
  const RopeCacheWrite op{.q = qkv.slice(1, 0, kHeads),
                          .k = qkv.slice(1, kHeads, kv_heads),
                          .v = qkv.slice(1, kHeads + kv_heads, kv_heads),
                          .positions = pools.indices(places),
                          .table = pools.random(f32, {rows, kHeadSize})[0],
                          .slots = pools.indices(places),
                          .k_cache = pools.scratch(bf16, cache)[0],
                          .v_cache = pools.scratch(bf16, cache)[0],
                          .q_norm = pools.random(bf16, {kHeadSize})[0],
                          .k_norm = pools.random(bf16, {kHeadSize})[0]};
  outputs.written.insert(outputs.written.end(), {op.k_cache, op.v_cache});
  return make_problem(pools, {}, {.bytes = 4.0 * qkv.elements()}, outputs, [=](int) { return op; });
}

std::vector<Case> cases_of(std::string_view op, std::string_view size_name, std::initializer_list<int> sizes,
                           Problem (*make)(Pools&, std::int64_t rows, std::int64_t size)) {
  std::vector<Case> list;
  for (const int size : sizes) {
    for (const int rows : {1, 8, 32, 128, 512, 4096}) {
      list.push_back({.family = std::string(op),
                      .name = fmt::format("{}/m{}_{}{}", op, rows, size_name, size),
                      .make = [=](Pools& pools) { return make(pools, rows, size); }});
    }
  }
  return list;
}

const Registration kNormCases(RmsNormQuantize::kName, [] {
  return cases_of(RmsNormQuantize::kName, "d", {1024, 2048, 4096, 7168}, make_norm);
});
const Registration kSwiGluCases(SwiGluQuantize::kName, [] {
  return cases_of(SwiGluQuantize::kName, "i", {3072, 12288}, make_swiglu);
});
const Registration kRopeCases(RopeCacheWrite::kName, [] {
  return cases_of(RopeCacheWrite::kName, "kv", {4, 8}, make_rope);
});

}  // namespace
}  // namespace samebits::bench
