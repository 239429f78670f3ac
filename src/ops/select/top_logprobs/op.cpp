// Checks and twin of the top log-probabilities.
#include "ops/select/top_logprobs/op.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <ranges>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/parallel.hpp"
#include "ops/rowwise/rows.hpp"
#include "ops/select/sampling/op.hpp"
#include "ops/select/top_logprobs/order.hpp"

namespace samebits {
namespace {

void rank_row(const top_logprobs::Call& call, std::int64_t row) {
  const std::span logits(call.logits(row), call.logits(row) == nullptr ? 0 : call.vocabulary);
  std::array<sampling::Key, TopLogprobs::kMaxTokens> best{};
  const auto key_of = [&](int id) { return sampling::key_of(logits[id], id); };
  std::ranges::partial_sort_copy(
      std::views::iota(0, static_cast<int>(logits.size())) | std::views::transform(key_of),
      std::span(best).first(call.keys()), std::greater{});
  const sampling::Mass mass = top_logprobs::Call::has_distribution(best.data())
                                  ? sampling::row_mass(logits, top_logprobs::Call::softmax(best.data()))
                                  : 0;
  for (int place = 0; place <= call.k; ++place) call.write(row, place, best.data(), mass);
}

}  // namespace

template <>
struct OpTraits<TopLogprobs> {
  static Device check(const TopLogprobs& op) {
    Checker check(TopLogprobs::kName);
    check.tensor("logits", op.logits).dtype(DType::f32).rank(2).matrix();
    check.require(op.logits.shape[1] > 0 && op.logits.shape[1] <= Sample::kMaxVocabulary,
                  "logits must have a vocabulary of 1 to {}, not {}", Sample::kMaxVocabulary,
                  op.logits.shape[1]);
    const Argument ids = check.tensor("ids", op.ids).dtype(DType::i32).rank(2).packed();
    check.require(op.ids.shape[1] <= TopLogprobs::kMaxTokens, "ids must have at most {} columns, not {}",
                  TopLogprobs::kMaxTokens, op.ids.shape[1]);
    const std::int64_t rows = op.ids.shape[0];
    check.tensor("sources", op.sources).dtype(DType::i32).shape({rows}).packed();
    check.tensor("scored", op.scored).dtype(DType::i32).shape({rows}).packed();
    const Argument logprobs = check.tensor("logprobs", op.logprobs);
    const Argument scored_logprobs = check.tensor("scored_logprobs", op.scored_logprobs);
    logprobs.dtype(DType::f32).shape(op.ids.shape).packed().apart_from("ids", op.ids);
    scored_logprobs.dtype(DType::f32).shape({rows}).packed();
    scored_logprobs.apart_from("ids", op.ids).apart_from("logprobs", op.logprobs);
    for (const Argument& written : {ids, logprobs, scored_logprobs})
      written.apart_from("logits", op.logits)
          .apart_from("sources", op.sources)
          .apart_from("scored", op.scored);
    return check.device();
  }
  static bool is_empty(const TopLogprobs& op) { return op.sources.elements() == 0; }
  static void twin(const TopLogprobs& op) {
    const top_logprobs::Call call(op);
    parallel_for(op.ids.shape[0], rows_per_piece(call.vocabulary), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) rank_row(call, row);
    });
  }
  static auto kernels() { return top_logprobs_kernels(); }
};

SAMEBITS_DEFINE_OP(TopLogprobs);

}  // namespace samebits
