// The fused ops, at the shapes of Qwen3-8B, Qwen3-30B-A3B and the hybrids. In a model the kernel before has
// just written their inputs, so every launch takes the same ones.
#include "samebits/fused.hpp"

#include <fmt/core.h>

#include <numeric>

#include "bench/cases.hpp"
#include "core/portable.hpp"
#include "samebits/fp8.hpp"

namespace samebits::bench {
namespace {

using enum DType;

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

struct Heads {
  std::int64_t queries, kv, size, rotary_size;
  DType norms;
};

Problem make_rope(Pools& pools, std::int64_t rows, const Heads& heads) {
  std::vector<std::int32_t> places(rows);
  std::iota(places.begin(), places.end(), 0);
  const Dims cache{ceil_div(rows, kPageSize), kPageSize, heads.kv, heads.size};
  Outputs outputs;
  const TensorView qkv = updated(pools, bf16, {rows, heads.queries + 2 * heads.kv, heads.size}, outputs);
  const RopeCacheWrite op{.q = qkv.slice(1, 0, heads.queries),
                          .k = qkv.slice(1, heads.queries, heads.kv),
                          .v = qkv.slice(1, heads.queries + heads.kv, heads.kv),
                          .positions = pools.indices(places),
                          .table = pools.random(f32, {rows, heads.rotary_size})[0],
                          .slots = pools.indices(places),
                          .k_cache = pools.scratch(bf16, cache)[0],
                          .v_cache = pools.scratch(bf16, cache)[0],
                          .q_norm = pools.random(heads.norms, {heads.size})[0],
                          .k_norm = pools.random(heads.norms, {heads.size})[0]};
  outputs.written.insert(outputs.written.end(), {op.k_cache, op.v_cache});
  return make_problem(pools, {}, {.bytes = 4.0 * qkv.elements()}, outputs, [=](int) { return op; });
}

Problem make_qwen3_rope(Pools& pools, std::int64_t rows, std::int64_t kv_heads) {
  return make_rope(pools, rows, {32, kv_heads, 128, 128, bf16});
}

Problem make_hybrid_rope(Pools& pools, std::int64_t rows, std::int64_t heads) {
  return make_rope(pools, rows, {heads, 2, 256, 64, f32});
}

std::vector<Case> cases_of(std::string_view op, std::string_view size_name, std::initializer_list<int> sizes,
                           Problem (*make)(Pools&, std::int64_t rows, std::int64_t size),
                           std::string_view family = {}) {
  std::vector<Case> list;
  for (const int size : sizes) {
    for (const int rows : {1, 8, 32, 64, 128, 192, 256, 512, 4096}) {
      list.push_back({.family = std::string(family.empty() ? op : family),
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
  return cases_of(RopeCacheWrite::kName, "kv", {4, 8}, make_qwen3_rope);
});
const Registration kHybridSwiGluCases(SwiGluQuantize::kName, [] {
  return cases_of(SwiGluQuantize::kName, "i", {512}, make_swiglu, kHybridShapes);
});
const Registration kHybridRopeCases(RopeCacheWrite::kName, [] {
  return cases_of(RopeCacheWrite::kName, "d256_h", {16, 24}, make_hybrid_rope, kHybridShapes);
});

}  // namespace
}  // namespace samebits::bench
