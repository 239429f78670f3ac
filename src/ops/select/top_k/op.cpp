// Checks, twin and dispatch of top-k.
#include "ops/select/top_k/op.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/parallel.hpp"
#include "core/power_of_two.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {
namespace {

void choose_in_row(const top_k::Call& call, std::int64_t row) {
  const int length = call.length(row);
  if (length <= call.chosen) return call.choose_all(row, length, 0, 1);

  // The keys are distinct, and a larger one is a better score. The best k so far make a heap, worst on top.
  const auto key_of = [&](int index) {
    return std::uint64_t{call.rank(row, index)} << 32 | ~static_cast<std::uint32_t>(index);
  };
  std::array<std::uint64_t, TopK::kMaxChosen> keys;
  const std::span best(keys.data(), call.chosen);
  for (int index = 0; index < call.chosen; ++index) best[index] = key_of(index);
  std::ranges::make_heap(best, std::greater{});
  for (int index = call.chosen; index < length; ++index) {
    const std::uint64_t key = key_of(index);
    if (key < best.front()) continue;
    std::ranges::pop_heap(best, std::greater{});
    best.back() = key;
    std::ranges::push_heap(best, std::greater{});
  }
  const std::span indices(call.indices.row<std::int32_t>(row), call.chosen);
  std::ranges::transform(best, indices.begin(),
                         [](std::uint64_t key) { return static_cast<std::int32_t>(~key); });
  std::ranges::sort(indices);
}

}  // namespace

template <>
struct OpTraits<TopK> {
  static Device check(const TopK& op) {
    Checker check(TopK::kName);
    check.tensor("scores", op.scores).dtype(kFloatTypes).rank(2).matrix();
    const Argument indices = check.tensor("indices", op.indices).dtype(DType::i32).rank(2).matrix();
    check.require(op.scores.shape[1] <= TopK::kMaxScores, "scores must have at most {} columns, not {}",
                  TopK::kMaxScores, op.scores.shape[1]);
    check.require(op.indices.shape[1] <= TopK::kMaxChosen, "indices must have at most {} columns, not {}",
                  TopK::kMaxChosen, op.indices.shape[1]);
    const std::int64_t rows = op.scores.shape[0];
    indices.shape({rows, op.indices.shape[1]}).apart_from("scores", op.scores);
    if (op.lengths) {
      check.tensor("lengths", *op.lengths).dtype(DType::i32).shape({rows}).packed();
      indices.apart_from("lengths", *op.lengths);
    }
    return check.device();
  }
  static bool is_empty(const TopK& op) { return op.indices.elements() == 0; }
  static void twin(const TopK& op) {
    const top_k::Call call = top_k::call_of(op);
    parallel_for(call.indices.rows, rows_per_piece(call.width + call.chosen),
                 [&](std::int64_t first, std::int64_t end) {
                   for (std::int64_t row = first; row < end; ++row) choose_in_row(call, row);
                 });
  }
  static auto kernels() { return top_k::kernels(); }
  static TuningKey key(const TopK& op) {
    return {TopK::kName, op.scores.shape[0], {{{"n", power_of_two(op.scores.shape[1])}}}};
  }
};

SAMEBITS_DEFINE_OP(TopK);

}  // namespace samebits
