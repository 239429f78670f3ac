// exl3_decode, exl3_batch, exl3_prefill and exl3_widths.
#include "bench/families/gemm/exl3.hpp"

#include <fmt/core.h>

#include <array>
#include <cmath>

#include "bench/cases.hpp"
#include "bench/samples.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "ops/gemm/exl3/trellis.hpp"

namespace samebits::bench {
namespace {

using enum Exl3Codebook;
using Size = std::pair<std::int64_t, std::int64_t>;  // N and K.

constexpr std::array<Size, 3> kBenchmarkedSizes{{{4096, 4096}, {14336, 4096}, {4096, 14336}}};
// Qwen3-8B's and Qwen3-30B-A3B's.
constexpr std::array<Size, 8> kModelSizes{{{1024, 4096},
                                           {6144, 4096},
                                           {12288, 4096},
                                           {4096, 12288},
                                           {2048, 4096},
                                           {768, 2048},
                                           {4096, 2048},
                                           {512, 2048}}};
// Their heads, which have 6 bits, write f32 and get at most 512 rows.
constexpr std::array<Size, 2> kHeadSizes{{{151936, 4096}, {151936, 2048}}};
constexpr int kMaxHeadRows = 512;
constexpr std::array kBenchmarkedRows{1, 4, 16, 64, 256, 2048};
constexpr std::array kSweptRows{1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096};

constexpr Gaussian kInputScales{0, 0.02F};
constexpr int kInputExponent = 3;  // As exl3_input_exponent gives for such scales.

std::int64_t record_of(double bits) { return std::lround(16 * bits); }

// Eight rows, in three blocks of columns.
bool matches_twin(const Exl3Linear& op) {
  constexpr std::int64_t kBlock = exl3::kHadamardSize;
  constexpr std::int64_t kTiles = kBlock / exl3::kTileSize;
  const auto fetch = [](const TensorView& view) { return Tensor::copy_of(view, Device::cpu()); };
  const std::vector<std::int64_t> rows = sample_indices(op.x.shape[0], 8);
  const Tensor x = gather_rows(op.x, rows);
  const Tensor got = gather_rows(op.out, rows);
  const Tensor suh = fetch(op.suh);
  const std::int64_t tile_rows = op.trellis.shape[0];
  const std::int64_t record = op.trellis.shape[2];
  const TensorView words = op.trellis.reshape({tile_rows, op.trellis.shape[1] * record});
  return std::ranges::all_of(sample_indices(op.out.shape[1] / kBlock, 3), [&](std::int64_t block) {
    const Tensor trellis = fetch(words.slice(1, block * kTiles * record, kTiles * record));
    const Tensor svh = fetch(op.svh.slice(0, block * kBlock, kBlock));
    const Tensor expected(op.out.dtype, {std::ssize(rows), kBlock});
    run(Exl3Linear{x, trellis.view().reshape({tile_rows, kTiles, record}), suh, svh, op.codebook,
                   op.input_exponent, expected});
    return same_bytes(got.view().slice(1, block * kBlock, kBlock), expected);
  });
}

Case case_of(const Exl3Shape& shape, bool benchmarked) {
  const auto make = [shape](Pools& pools) {
    const Exl3Layers layers(pools, shape);
    Problem problem = make_problem(pools, layers.rotation, layers.work, {{layers.common.out}}, layers);
    problem.matches_twin = [layers] { return matches_twin(layers(0)); };
    return problem;
  };
  const char* by_rows = shape.m <= 16 ? "exl3_decode" : shape.m <= 256 ? "exl3_batch" : "exl3_prefill";
  return {.family = shape.bits == 3 || shape.bits == 4 ? by_rows : "exl3_widths",
          .name = fmt::format("exl3_linear/{}_b{:g}_m{}_n{}_k{}", shape.codebook == mul1 ? "mul1" : "mcg",
                              shape.bits, shape.m, shape.n, shape.k),
          .benchmarked = benchmarked,
          .make = make,
          .swept = shape.codebook == mul1 && shape.bits == 4};  // All formats share its entries in the table.
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const auto& [n, k] : kBenchmarkedSizes) {
    for (const std::int64_t m : kSweptRows) {
      const bool benchmarked = std::ranges::count(kBenchmarkedRows, m) > 0;
      list.push_back(case_of({mul1, 4, m, n, k}, benchmarked));
      if (!benchmarked) continue;
      for (const auto& [codebook, bits] : {std::pair{mul1, 3.0}, {mcg, 4.0}, {mcg, 3.0}})
        list.push_back(case_of({codebook, bits, m, n, k}, true));
    }
  }
  for (const auto& [n, k] : kModelSizes) {
    for (const std::int64_t m : kSweptRows) list.push_back(case_of({mul1, 4, m, n, k}, false));
  }
  for (const auto& [n, k] : kHeadSizes) {
    for (const std::int64_t m : kSweptRows) {
      if (m > kMaxHeadRows) break;
      list.push_back(case_of({mul1, 6, m, n, k, DType::f32}, false));
      list.back().swept = true;
    }
  }
  for (const std::int64_t m : {1, 256}) {
    for (const Exl3Codebook codebook : {mul1, mcg}) {
      for (const double bits : {1.0, 1.5, 2.0, 2.5, 3.5, 5.0, 6.0, 7.0, 8.0}) {
        if (exl3::is_valid_record(record_of(bits), codebook))
          list.push_back(case_of({codebook, bits, m, 14336, 4096}, true));
      }
    }
  }
  return list;
}

const Registration kCases(Exl3Linear::kName, cases);

}  // namespace

Exl3Layers::Exl3Layers(Pools& pools, const Exl3Shape& shape) {
  const auto& [codebook, bits, m, n, k, out] = shape;
  const Dims words{k / exl3::kTileSize, n / exl3::kTileSize, record_of(bits)};
  work = {2.0 * words.product(), 2.0 * m * n * k};
  rotation = Rotation::of_weights(2 * words.product());
  trellis = pools.random(DType::i16, words, rotation.copies);
  suh = pools.random(DType::f16, {k}, rotation.copies, kInputScales);
  svh = pools.random(DType::f16, {n}, rotation.copies);
  common = {.x = pools.random(DType::f16, {m, k})[0],
            .codebook = codebook,
            .input_exponent = kInputExponent,
            .out = pools.scratch(out, {m, n})[0]};
}

Exl3Linear Exl3Layers::operator()(int copy) const {
  Exl3Linear op = common;
  op.trellis = trellis[copy];
  op.suh = suh[copy];
  op.svh = svh[copy];
  return op;
}

}  // namespace samebits::bench
