#include <fmt/core.h>

#include <array>

#include "bench/cases.hpp"
#include "bench/samples.hpp"
#include "samebits/sampling.hpp"

namespace samebits::bench {
namespace {

struct Setting {
  std::string_view name;
  float temperature;
  std::int32_t top_k;
  float top_p;
};

// Dispatch cannot see the settings, so only the first is swept. On standard normal logits, the nucleus of
// `top_p` has some tens of tokens, and that of `wide_top_p` some tens of thousands.
constexpr std::array<Setting, 5> kSettings{{{"top_k_top_p", 0.15F, 50, 0.9F},
                                            {"greedy", 0, 0, 1},
                                            {"temperature", 0.15F, 0, 1},
                                            {"top_p", 0.15F, 0, 0.9F},
                                            {"wide_top_p", 0.5F, 0, 0.95F}}};

bool matches_twin(const Sample& op) {
  const auto on_cpu = [](const TensorView& view) { return Tensor::copy_of(view, Device::cpu()); };
  const Tensor ids(DType::i32, op.ids.shape);
  const Tensor logprobs(DType::f32, op.logprobs.shape);
  run(Sample{on_cpu(op.logits), on_cpu(op.temperatures), on_cpu(op.top_k), on_cpu(op.top_p), on_cpu(op.seeds),
             on_cpu(op.positions), on_cpu(*op.scored), ids, logprobs});
  return same_bytes(on_cpu(op.ids), ids) && same_bytes(on_cpu(op.logprobs), logprobs);
}

Problem make(Pools& pools, std::int64_t rows, std::int64_t vocabulary, const Setting& setting) {
  const std::int64_t bytes = 4 * rows * vocabulary;
  const Rotation rotation = Rotation::of_inputs(bytes);
  const Copies logits = pools.random(DType::f32, {rows, vocabulary}, rotation.copies);
  const auto all_rows = [&](DType dtype, auto value) {
    const TensorView view = pools.scratch(dtype, {rows})[0];
    copy(TensorView::packed(std::vector(rows, value).data(), dtype, {rows}), view);
    return view;
  };
  const Sample first{.logits = logits[0],
                     .temperatures = all_rows(DType::f32, setting.temperature),
                     .top_k = all_rows(DType::i32, setting.top_k),
                     .top_p = all_rows(DType::f32, setting.top_p),
                     .seeds = all_rows(DType::i64, std::int64_t{1}),
                     .positions = all_rows(DType::i32, 0),
                     .scored = all_rows(DType::i32, -1),
                     .ids = pools.scratch(DType::i32, {rows})[0],
                     .logprobs = pools.scratch(DType::f32, {rows, 2})[0]};
  Problem problem = make_problem(pools, rotation, {.bytes = static_cast<double>(bytes)},
                                 {{first.ids, first.logprobs}}, [=](int index) {
                                   Sample op = first;
                                   op.logits = logits[index];
                                   return op;
                                 });
  problem.matches_twin = [=] { return matches_twin(first); };
  return problem;
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const int vocabulary : {32000, 151936, 248320}) {
    for (const int rows : {1, 8, 16, 24, 32, 48, 64, 128, 512}) {
      for (const Setting& setting : kSettings) {
        const bool swept = setting.name == kSettings.front().name;
        const bool benchmarked = vocabulary == 151936 && (rows == 1 || rows == 64);
        if (!swept && !benchmarked) continue;
        list.push_back({.family = "sample",
                        .name = fmt::format("sample/m{}_v{}_{}", rows, vocabulary, setting.name),
                        .benchmarked = benchmarked,
                        .make = [=](Pools& pools) { return make(pools, rows, vocabulary, setting); },
                        .swept = swept});
      }
    }
  }
  return list;
}

const Registration kCases(Sample::kName, cases);

}  // namespace
}  // namespace samebits::bench
