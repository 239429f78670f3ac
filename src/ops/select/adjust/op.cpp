// Checks and twin of the adjustment of logits.
#include "ops/select/adjust/op.hpp"

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/parallel.hpp"
#include "ops/rowwise/rows.hpp"
#include "ops/select/adjust/order.hpp"

namespace samebits {

template <>
struct OpTraits<AdjustLogits> {
  static Device check(const AdjustLogits& op) {
    Checker check(AdjustLogits::kName);
    check.tensor("logits", op.logits).dtype(DType::f32).rank(2).matrix();
    const Argument out = check.tensor("out", op.out).dtype(DType::f32).rank(2).matrix();
    const std::int64_t rows = op.out.shape[0];
    const std::int64_t vocabulary = op.logits.shape[1];
    check.require(vocabulary > 0 && vocabulary <= Sample::kMaxVocabulary,
                  "logits must have a vocabulary of 1 to {}, not {}", Sample::kMaxVocabulary, vocabulary);
    out.shape({rows, vocabulary}).apart_from("logits", op.logits);
    const auto array = [&](std::string_view name, const TensorView& view, DType dtype, const Dims& shape) {
      check.tensor(name, view).dtype(dtype).shape(shape).packed();
      out.apart_from(name, view);
    };
    const std::int64_t edits = op.edit_tokens.elements();
    const std::int64_t words = ceil_div(vocabulary, adjust::kMaskBits);
    array("sources", op.sources, DType::i32, {rows});
    array("edit_ranges", op.edit_ranges, DType::i32, {rows, 2});
    array("edit_tokens", op.edit_tokens, DType::i32, {edits});
    array("edit_counts", op.edit_counts, DType::i32, {edits});
    array("edit_biases", op.edit_biases, DType::f32, {edits});
    array("penalties", op.penalties, DType::f32, {rows, 3});
    array("mask_rows", op.mask_rows, DType::i32, {rows});
    array("masks", op.masks, DType::i32, {op.masks.elements() / words, words});
    array("min_p", op.min_p, DType::f32, {rows});
    array("temperatures", op.temperatures, DType::f32, {rows});
    return check.device();
  }
  static bool is_empty(const AdjustLogits& op) { return op.out.elements() == 0; }
  static void twin(const AdjustLogits& op) {
    const adjust::Call call(op);
    parallel_for(op.out.shape[0], rows_per_piece(op.out.shape[1]), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) {
        if (!call.copy_allowed(row, {})) continue;
        call.edit(row, {});
        if (call.has_min_p(row)) call.drop_unlikely(row, call.best_rank(row, {}), {});
      }
    });
  }
  static auto kernels() { return adjust_logits_kernels(); }
};

SAMEBITS_DEFINE_OP(AdjustLogits);

}  // namespace samebits
