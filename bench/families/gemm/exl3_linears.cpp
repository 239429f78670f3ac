// Sweep cases for EXL3 layers that share their launches.
#include "samebits/exl3_linears.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "bench/cases.hpp"
#include "bench/families/gemm/exl3.hpp"
#include "ops/gemm/exl3/order.hpp"

namespace samebits::bench {
namespace {

struct Sizes {
  std::int64_t k;
  std::array<std::int64_t, Exl3Linears::kMaxLayers> columns;  // Then zeros.
};

// The layers are ranges of one wide layer's columns.
Problem make(Pools& pools, std::int64_t m, const Sizes& sizes) {
  const Exl3Layers wide(
      pools, {Exl3Codebook::mul1, 4, m, std::reduce(sizes.columns.begin(), sizes.columns.end()), sizes.k});
  return make_problem(pools, wide.rotation, wide.work, {{wide.common.out}}, [=](int copy) {
    Exl3Linears op;
    std::int64_t first = 0;
    for (const std::int64_t n : sizes.columns) {
      if (n == 0) break;
      Exl3Linear& layer = op.layers.emplace_back(wide(copy));
      layer.trellis = layer.trellis.slice(1, first / exl3::kTileSize, n / exl3::kTileSize);
      layer.svh = layer.svh.slice(0, first, n);
      layer.out = layer.out.slice(1, first, n);
      first += n;
    }
    return op;
  });
}

std::vector<Case> cases() {
  std::vector<Case> list;
  // Qwen3-8B's and Qwen3-30B-A3B's, and a shared expert's.
  for (const Sizes& sizes : std::vector<Sizes>{{4096, {4096, 1024, 1024}},
                                               {4096, {12288, 12288}},
                                               {2048, {4096, 512, 512}},
                                               {2048, {512, 512}}}) {
    for (const std::int64_t m : {1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048, 4096}) {
      list.push_back(
          {.family = "exl3_linears",
           .name = fmt::format("exl3_linears/m{}_n{}_k{}", m,
                               fmt::join(sizes.columns.begin(), std::ranges::find(sizes.columns, 0), "and"),
                               sizes.k),
           .make = [=](Pools& pools) { return make(pools, m, sizes); }});
    }
  }
  return list;
}

const Registration kCases(Exl3Linears::kName, cases);

}  // namespace
}  // namespace samebits::bench
