// fp8_grouped: 32 groups in the contiguous and the masked layout.
#include "samebits/fp8_grouped.hpp"

#include <fmt/core.h>

#include <array>

#include "bench/cases.hpp"
#include "bench/samples.hpp"
#include "core/portable.hpp"
#include "ops/gemm/problem.hpp"

namespace samebits::bench {
namespace {

constexpr int kGroups = 32;
// As DeepGEMM's times were taken: a masked group has room for this many rows, and uneven groups are padded to
// it.
constexpr int kRoom = 128;

enum class Layout : std::uint8_t { contiguous, contiguous_uneven, masked };

struct Shape {
  Layout layout;
  int m;  // The mean rows of a group.
  std::int64_t n;
  std::int64_t k;

  // Uneven groups have up to 76 rows more or fewer, in a scattered order.
  [[nodiscard]] int rows_of(int group) const {
    if (layout != Layout::contiguous_uneven) return m;
    const int rank = (group * 13 + 5) % kGroups;
    const int distance = 76 * (rank % (kGroups / 2) + 1) / (kGroups / 2);
    return rank < kGroups / 2 ? m - distance : m + distance;
  }
};

// -1 for padding.
std::vector<std::int32_t> group_of_each_row(const Shape& shape) {
  std::vector<std::int32_t> ids;
  for (int group = 0; group < kGroups; ++group) {
    ids.insert(ids.end(), shape.rows_of(group), group);
    if (shape.layout != Layout::contiguous) ids.resize(round_up(ids.size(), kRoom), -1);
  }
  return ids;
}

// The dense twin, on the first and last row of four groups, in two blocks of columns.
bool matches_twin(const Fp8GroupedGemm& op, const Shape& shape, const std::vector<std::int32_t>& ids) {
  return std::ranges::all_of(sample_indices(kGroups, 4), [&](std::int64_t group) {
    const std::int64_t first = std::ranges::find(ids, group) - ids.begin();
    const std::vector<std::int64_t> rows{first, first + shape.rows_of(static_cast<int>(group)) - 1};
    const Tensor got = gather_rows(op.out, rows);
    return std::ranges::all_of(sample_indices(fp8_blocks(shape.n), 2), [&](std::int64_t block) {
      const TensorView b = gemm::member_of(op.b, group).slice(0, block * kFp8Block, kFp8Block);
      const Tensor expected(op.out.dtype, {2, kFp8Block});
      run(Fp8Gemm{gather_rows(op.a, rows), gather_rows(op.a_scale, rows), Tensor::copy_of(b, Device::cpu()),
                  gather_rows(gemm::member_of(op.b_scale, group), {block}), expected});
      return same_bytes(got.view().slice(1, block * kFp8Block, kFp8Block), expected);
    });
  });
}

Problem make(Pools& pools, const Shape& shape) {
  const auto& [layout, m, n, k] = shape;
  const std::vector<std::int32_t> ids = group_of_each_row(shape);
  const std::int64_t rows = std::ssize(ids);
  const Fp8GroupedGemm op{
      .a = pools.random(DType::e4m3, {rows, k}, 1, kFp8Values)[0],
      .a_scale = pools.random(DType::f32, {rows, fp8_blocks(k)}, 1, kFp8Scales)[0],
      .b = pools.random(DType::e4m3, {kGroups, n, k}, 1, kFp8Values)[0],
      .b_scale = pools.random(DType::f32, {kGroups, fp8_blocks(n), fp8_blocks(k)}, 1, kFp8Scales)[0],
      .group_ids = pools.indices(ids),
      .out = pools.scratch(DType::bf16, {rows, n})[0]};
  const auto by_group = [](const TensorView& view) { return view.reshape({kGroups, kRoom, view.shape[1]}); };
  const Work work{1.0 * kGroups * n * k, 2.0 * kGroups * m * n * k, kPeak8Bit};
  // One launch reads many times the L2's size in weights, so one copy of them stays cold.
  const auto problem_of = [&](const auto& call) {
    return make_problem(pools, {}, work, {{op.out}}, [call](int) { return call; });
  };
  Problem problem =
      layout != Layout::masked
          ? problem_of(op)
          : problem_of(Fp8MaskedGemm{by_group(op.a), by_group(op.a_scale), op.b, op.b_scale,
                                     pools.indices(std::vector(kGroups, m)), by_group(op.out), m});
  problem.matches_twin = [=] { return matches_twin(op, shape, ids); };
  return problem;
}

std::vector<Case> cases() {
  constexpr std::array kLayoutNames{"contiguous", "contiguous_uneven", "masked"};
  std::vector<Case> list;
  const auto add = [&](const Shape& shape, bool benchmarked) {
    list.push_back({.family = "fp8_grouped",
                    .name = fmt::format("fp8_grouped_{}/g{}_m{}_n{}_k{}",
                                        kLayoutNames.at(static_cast<int>(shape.layout)), kGroups, shape.m,
                                        shape.n, shape.k),
                    .benchmarked = benchmarked,
                    .make = [=](Pools& pools) { return make(pools, shape); }});
  };
  // DeepSeek-V3's experts.
  for (const auto& [n, k] : {std::pair{4096, 7168}, std::pair{7168, 2048}}) {
    for (const int m : {32, 96, 256}) add({Layout::contiguous, m, n, k}, m == 256);
    add({Layout::contiguous_uneven, 256, n, k}, true);
    for (const int m : {4, 48, 128}) add({Layout::masked, m, n, k}, m == 4);
  }
  return list;
}

const Registration kCases(Fp8GroupedGemm::kName, cases);

}  // namespace
}  // namespace samebits::bench
