#include "samebits/top_k.hpp"

#include <fmt/core.h>

#include <random>

#include "bench/cases.hpp"
#include "bench/samples.hpp"

namespace samebits::bench {
namespace {

constexpr std::int64_t kChosen = 512;
constexpr std::int64_t kDistinctScores = std::int64_t{1} << 22;

// Sums of four rectified normals, as QSA's indexer gives.
const std::vector<float>& distinct_scores() {
  static const std::vector<float> scores = [] {
    std::mt19937 bits;  // NOLINT(cert-msc32-c, cert-msc51-cpp): every run times the same data.
    std::normal_distribution<float> normal;
    std::vector<float> sums(kDistinctScores);
    for (float& sum : sums) {
      for (int term = 0; term < 4; ++term) sum += std::max(normal(bits), 0.0F);
    }
    return sums;
  }();
  return scores;
}

// Repeats those scores in memory of its own, so that no launch finds another's input in the cache.
Copies make_scores(Pools& pools, const Dims& shape, int copies) {
  const TensorView all = pools.scratch(DType::f32, {copies * shape.product()})[0];
  for (std::int64_t first = 0; first < all.elements(); first += kDistinctScores) {
    const std::int64_t count = std::min(kDistinctScores, all.elements() - first);
    copy(TensorView::packed(distinct_scores().data(), DType::f32, {count}), all.slice(0, first, count));
  }
  return {all.slice(0, 0, shape.product()).reshape(shape), 4 * shape.product()};
}

bool matches_twin(const TopK& op) {
  const std::vector<std::int64_t> rows = sample_indices(op.scores.shape[0], 64);
  const Tensor indices(DType::i32, {std::ssize(rows), kChosen});
  run(TopK{gather_rows(op.scores, rows), indices});
  return same_bytes(gather_rows(op.indices, rows), indices);
}

// Like vLLM's kernels, it reads the rows' lengths on the device.
Problem make(Pools& pools, std::int64_t rows, std::int32_t width) {
  constexpr std::int64_t kMostBytes = std::int64_t{1} << 29;  // They are carried from the host.
  const std::int64_t bytes = 4 * rows * width;
  Rotation rotation = Rotation::of_inputs(bytes);
  rotation.copies = std::min(rotation.copies, static_cast<int>(kMostBytes / bytes));
  const Copies scores = make_scores(pools, {rows, width}, rotation.copies);
  const Copies indices = pools.scratch(DType::i32, {rows, kChosen}, rotation.copies);
  const TensorView lengths = pools.indices(std::vector(rows, width));
  const auto op_on = [=](int copy) { return TopK{scores[copy], indices[copy], lengths}; };
  Problem problem =
      make_problem(pools, rotation, {.bytes = static_cast<double>(bytes)}, {{indices[0]}}, op_on);
  problem.matches_twin = [=] { return matches_twin(op_on(0)); };
  return problem;
}

std::vector<Case> cases() {
  std::vector<Case> list;
  for (const int width : {2048, 8192, 32768, 65536}) {
    for (const int rows : {1, 16, 64, 512}) {
      list.push_back({.family = "topk",
                      .name = fmt::format("topk/rows{}_n{}_k{}", rows, width, kChosen),
                      .benchmarked = width != 32768 && rows != 512,
                      .make = [=](Pools& pools) { return make(pools, rows, width); }});
    }
  }
  return list;
}

const Registration kCases(TopK::kName, cases);

}  // namespace
}  // namespace samebits::bench
