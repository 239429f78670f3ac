// exl3_moe_decode and exl3_moe_prefill, and the same layers at other widths, under a skewed routing and in
// 8-row tiles.
#include <fmt/core.h>

#include <array>
#include <numeric>
#include <random>
#include <set>

#include "bench/cases.hpp"
#include "bench/samples.hpp"
#include "contract/families/moe/exl3_moe_tiles.hpp"
#include "core/has_cuda.hpp"
#include "core/portable.hpp"
#include "ops/moe/exl3/op.hpp"

namespace samebits::bench {
namespace {

using enum Exl3Codebook;
using exl3_moe::kProjections;
using exl3_moe::kTrellisUnitBytes;
using exl3_moe::TableEntry;

struct Sizes {
  std::int64_t hidden, intermediate, experts;
  std::int64_t top = 8;
};

constexpr std::array<Sizes, 2> kBenchmarkedSizes{{{2048, 512, 256}, {4096, 2048, 64}}};
constexpr Sizes kQwen3Sizes{2048, 768, 128};
constexpr Sizes kFlashNextSizes{2560, 640, 512, 10};
constexpr std::array kBenchmarkedTokens{1, 4, 16, 64, 512, 3072};
constexpr std::array kSweptTokens{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072};

enum class Kind : std::uint8_t { uniform, skewed, in_8_row_tiles, of_a_rank };

constexpr std::int64_t kExpertsOfAllRanks = 256;

struct Shape {
  Exl3Codebook codebook;
  int even_bits, odd_bits;  // By expert.
  std::int64_t tokens;
  Sizes sizes;
  Kind kind = Kind::uniform;

  [[nodiscard]] std::int64_t layer_bytes(std::int64_t expert) const {
    return sizes.hidden * sizes.intermediate * (expert % 2 == 0 ? even_bits : odd_bits) / 8;
  }
};

// A token's experts are distinct, except that a skewed routing gives half of the slots to one. A rank's
// routes to the others' experts are -1.
std::vector<std::int32_t> random_ids(const Shape& shape, std::int64_t launches) {
  std::mt19937 engine(shape.tokens);
  std::vector<std::int32_t> experts(shape.sizes.experts);
  std::iota(experts.begin(), experts.end(), 0);
  std::vector<std::int32_t> ids(launches * shape.tokens * shape.sizes.top);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const std::size_t slot = i % shape.sizes.top;
    std::swap(experts[slot], experts[slot + engine() % (experts.size() - slot)]);
    ids[i] = shape.kind == Kind::skewed && slot % 2 == 0 ? 0 : experts[slot];
    if (shape.kind == Kind::of_a_rank && slot % (kExpertsOfAllRanks / shape.sizes.experts) != 0) ids[i] = -1;
  }
  return ids;
}

// Of the launch that reads least.
std::int64_t bytes_read(const Shape& shape, const std::vector<std::int32_t>& ids) {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (auto first = ids.begin(); first != ids.end(); first += shape.tokens * shape.sizes.top) {
    std::int64_t bytes = 0;
    for (const std::int32_t expert : std::set(first, first + shape.tokens * shape.sizes.top))
      bytes += expert < 0 ? 0 : kProjections * shape.layer_bytes(expert);
    least = std::min(least, bytes);
  }
  return least;
}

// With one more entry for the end.
std::vector<TableEntry> table_of(const Shape& shape) {
  constexpr int kHiddenExponent = 3;  // As exl3_input_exponent gives for the hidden side's scales.
  std::vector<TableEntry> table;
  std::int64_t start = 0;
  for (std::int64_t i = 0; i <= shape.sizes.experts * kProjections; ++i) {
    const std::int64_t expert = i / kProjections;
    table.push_back({static_cast<std::int32_t>(start),
                     2 * (expert % 2 == 0 ? shape.even_bits : shape.odd_bits),
                     i % kProjections == exl3_moe::kDown ? 0 : kHiddenExponent,
                     static_cast<std::int32_t>(shape.sizes.intermediate)});
    start += shape.layer_bytes(expert) / kTrellisUnitBytes;
  }
  return table;
}

// The last token, through a layer of just its own experts.
bool matches_twin(const Exl3Moe& op, const std::vector<TableEntry>& table) {
  constexpr std::int64_t kUnit = kTrellisUnitBytes / 2;
  const std::int64_t top = op.tokens.ids.shape[1];
  const std::vector last{op.tokens.x.shape[0] - 1};
  const Tensor ids = gather_rows(op.tokens.ids, last);
  const std::vector<std::int64_t> experts(ids.as<std::int32_t>(), ids.as<std::int32_t>() + top);
  std::iota(ids.as<std::int32_t>(), ids.as<std::int32_t>() + top, 0);

  // No expert is more than twice as long as another.
  const Tensor trellises(DType::i16, {2 * top * table[kProjections].start * kUnit});
  std::vector<TableEntry> own_table;
  std::int32_t start = 0;
  for (std::int64_t i = 0; i < top * kProjections; ++i) {
    const std::size_t index = experts[i / kProjections] * kProjections + i % kProjections;
    const std::int32_t units = table[index + 1].start - table[index].start;
    copy(op.experts.trellises.slice(0, table[index].start * kUnit, units * kUnit),
         trellises.view().slice(0, start * kUnit, units * kUnit));
    own_table.push_back(table[index]);
    own_table.back().start = std::exchange(start, start + units);
  }
  const auto scales = [&](const TensorView& all) {
    return gather_rows(all.reshape({all.shape[0], kProjections * all.shape[2]}), experts);
  };
  const auto by_projection = [top](const TensorView& rows) {
    return rows.reshape({top, kProjections, rows.shape[1] / kProjections});
  };
  const Tensor expected(op.tokens.out.dtype, {1, op.tokens.out.shape[1]});
  run(Exl3Moe{{gather_rows(op.tokens.x, last), ids, gather_rows(op.tokens.weights, last), expected},
              {.trellises = trellises,
               .table = TensorView::packed(own_table.data(), DType::i32, {top, kProjections, 4}),
               .hidden_scales = by_projection(scales(op.experts.hidden_scales)),
               .intermediate_scales = by_projection(scales(op.experts.intermediate_scales)),
               .codebook = op.experts.codebook}});
  return same_bytes(gather_rows(op.tokens.out, last), expected);
}

Problem problem_of(const Shape& shape, Pools& pools) {
  const auto [hidden, intermediate, experts, top] = shape.sizes;
  // More than any graph has, so that each launch has routes of its own.
  const std::int64_t launches = std::max<std::int64_t>(256 / shape.tokens, 16);
  const std::vector<std::int32_t> host_ids = random_ids(shape, launches);
  const std::vector<TableEntry> table = table_of(shape);
  const std::int64_t bytes = bytes_read(shape, host_ids);
  const Rotation layers = Rotation::of_weights(bytes);

  const TensorView ids = pools.indices(host_ids).reshape({launches * shape.tokens, top});
  const Copies trellises =
      pools.random(DType::i16, {table.back().start * kTrellisUnitBytes / 2}, layers.copies);
  const Copies hidden_scales =
      pools.random(DType::f16, {experts, kProjections, hidden}, layers.copies, {0, 0.02F});
  const Copies intermediate_scales =
      pools.random(DType::f16, {experts, kProjections, intermediate}, layers.copies);
  const Copies tables = pools.scratch(DType::i32, {experts, kProjections, 4}, layers.copies);
  for (int layer = 0; layer < layers.copies; ++layer)
    copy(TensorView::packed(table.data(), DType::i32, tables.first.shape), tables[layer]);
  const MoeTokens tokens{.x = pools.random(DType::f16, {shape.tokens, hidden})[0],
                         .weights = pools.random(DType::f32, {shape.tokens, top})[0],
                         .out = pools.scratch(DType::f16, {shape.tokens, hidden})[0],
                         .capacity = std::max(shape.tokens, MoeTokens().capacity)};
  const auto op_on = [=](int launch) {
    const int layer = launch % layers.copies;
    Exl3Moe op{tokens,
               {trellises[layer], tables[layer], hidden_scales[layer], intermediate_scales[layer],
                std::nullopt, shape.codebook, 1, 2 * std::max(shape.even_bits, shape.odd_bits)}};
    op.tokens.ids = ids.slice(0, launch * shape.tokens, shape.tokens);
    return op;
  };

  const Work work{static_cast<double>(bytes),
                  2.0 * shape.tokens * top * kProjections * hidden * intermediate};
  Problem problem = make_problem(pools, {static_cast<int>(launches)}, work, {{tokens.out}}, op_on);
  problem.rotation = layers;
  if (shape.kind != Kind::of_a_rank) problem.matches_twin = [=] { return matches_twin(op_on(0), table); };
  if constexpr (kHasCuda) {
    if (shape.kind != Kind::in_8_row_tiles) return problem;
    const std::span workspace = pools.workspace(plan(op_on(0)).workspace_bytes);
    problem.default_variant = "baseline";
    problem.variants = {problem.default_variant};
    problem.launch = [=](int index, std::string_view /*variant*/, Stream stream) {
      contract::launch_8_row_tiles(op_on(static_cast<int>(index % launches)),
                                   {.stream = stream, .workspace = workspace});
    };
  }
  return problem;
}

Case case_of(const Shape& shape, bool benchmarked) {
  const bool mixed = shape.even_bits != shape.odd_bits;
  const char* family = shape.tokens <= 64 ? "exl3_moe_decode" : "exl3_moe_prefill";
  if (shape.even_bits != 3 && shape.even_bits != 4) family = "exl3_moe_widths";
  const char* prefix = std::array{"exl3_moe", "exl3_moe_skewed", "exl3_moe_8_rows", "exl3_moe_of_a_rank"}.at(
      static_cast<int>(shape.kind));
  return {
      .family = shape.kind == Kind::uniform ? family : prefix,
      .name = fmt::format("{}/{}_b{}_t{}_h{}_i{}_e{}_top{}", prefix, shape.codebook == mul1 ? "mul1" : "mcg",
                          mixed ? "3and4" : std::to_string(shape.even_bits), shape.tokens, shape.sizes.hidden,
                          shape.sizes.intermediate, shape.sizes.experts, shape.sizes.top),
      .benchmarked = benchmarked,
      .make = [shape](Pools& pools) { return problem_of(shape, pools); },
      // All formats share its entries in the table.
      .swept = shape.codebook == mul1 && mixed && shape.kind == Kind::uniform};
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const Sizes& sizes : kBenchmarkedSizes) {
    for (const std::int64_t tokens : kSweptTokens) {
      const bool benchmarked = std::ranges::count(kBenchmarkedTokens, tokens) > 0;
      list.push_back(case_of({mul1, 3, 4, tokens, sizes}, benchmarked));
      if (!benchmarked) continue;
      list.push_back(case_of({mcg, 3, 4, tokens, sizes}, true));
      for (const Exl3Codebook codebook : {mul1, mcg}) {
        for (const int bits : {3, 4}) list.push_back(case_of({codebook, bits, bits, tokens, sizes}, true));
      }
    }
    for (const std::int64_t tokens : {64, 3072})
      list.push_back(case_of({mul1, 3, 4, tokens, sizes, Kind::skewed}, true));
    list.push_back(case_of({mul1, 3, 4, 3072, sizes, Kind::in_8_row_tiles}, true));
  }
  for (const int bits : {2, 5, 8})
    list.push_back(case_of({mul1, bits, bits, 16, kBenchmarkedSizes[1]}, true));
  for (const std::int64_t tokens : kSweptTokens)
    list.push_back(case_of({mul1, 3, 4, tokens, kQwen3Sizes}, false));
  list.push_back(case_of({mul1, 3, 4, 4096, kQwen3Sizes}, false));
  const auto sweep = [&](const char* family, const Sizes& sizes, std::initializer_list<std::int64_t> counts,
                         Kind kind = Kind::uniform) {
    for (const std::int64_t tokens : counts) {
      Case& added = list.emplace_back(case_of({mul1, 3, 3, tokens, sizes, kind}, false));
      added.family = family;
      added.swept = true;
    }
  };
  sweep(kHybridShapes, kFlashNextSizes, {1, 4, 16, 64, 256, 1024, 2048, 4096, 8192});
  for (const Sizes& sizes : {Sizes{4096, 2048, 256, 6}, {4096, 2048, 256}, {6144, 2048, 256}})
    sweep(kLargeShapes, sizes, {1, 2, 4, 16, 32, 128, 512, 1024, 4096});
  for (const std::int64_t ranks : {4, 8})
    sweep(kLargeShapes, {6144, 2048, kExpertsOfAllRanks / ranks}, {1, 4, 16, 32, 128, 512, 1024, 4096},
          Kind::of_a_rank);
  return list;
}

const Registration kCases(Exl3Moe::kName, cases);

}  // namespace
}  // namespace samebits::bench
