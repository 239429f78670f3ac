// Checks and dispatch of the greedy choice, with its twin, and of the sampler.
#include "ops/select/sampling/op.hpp"

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "ops/rowwise/rows.hpp"
#include "ops/select/sampling/order.hpp"

namespace samebits {

template <>
struct OpTraits<GreedyChoice> {
  static Device check(const GreedyChoice& op) {
    Checker check(GreedyChoice::kName);
    check.tensor("logits", op.logits).dtype(DType::f32).rank(2).matrix();
    check.require(op.logits.shape[1] > 0, "logits has an empty vocabulary");
    check.tensor("ids", op.ids)
        .dtype(DType::i32)
        .shape({op.logits.shape[0]})
        .packed()
        .apart_from("logits", op.logits);
    return check.device();
  }
  static bool is_empty(const GreedyChoice& op) { return op.ids.elements() == 0; }
  static void twin(const GreedyChoice& op) {
    const Matrix logits = as_matrix(op.logits);
    parallel_for(logits.rows, rows_per_piece(logits.columns), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) {
        BestLogit best;
        for (int i = 0; i < logits.columns; ++i) best.offer(logits.row<float>(row)[i], i);
        op.ids.as<std::int32_t>()[row] = best.index;
      }
    });
  }
  static auto kernels() { return greedy_choice_kernels(); }
  static TuningKey key(const GreedyChoice& op) {
    return {GreedyChoice::kName, op.logits.shape[0], {{{"vocabulary", op.logits.shape[1]}}}};
  }
};

SAMEBITS_DEFINE_OP(GreedyChoice);

template <>
struct OpTraits<Sample> {
  static Device check(const Sample& op) {
    Checker check(Sample::kName);
    check.tensor("logits", op.logits).dtype(DType::f32).rank(2).matrix();
    const std::int64_t rows = op.logits.shape[0];
    const std::int64_t vocabulary = op.logits.shape[1];
    check.require(vocabulary > 0, "logits has an empty vocabulary");
    check.require(vocabulary <= Sample::kMaxVocabulary, "logits has a vocabulary of {}, but the limit is {}",
                  vocabulary, Sample::kMaxVocabulary);
    const Argument ids = check.tensor("ids", op.ids);
    const Argument logprobs = check.tensor("logprobs", op.logprobs);
    ids.dtype(DType::i32).shape({rows}).packed().apart_from("logits", op.logits);
    logprobs.dtype(DType::f32).shape({rows, 2}).packed();
    logprobs.apart_from("logits", op.logits).apart_from("ids", op.ids);
    const auto setting = [&](std::string_view name, const TensorView& view, DType dtype) {
      check.tensor(name, view).dtype(dtype).shape({rows}).packed();
      ids.apart_from(name, view);
      logprobs.apart_from(name, view);
    };
    setting("temperatures", op.temperatures, DType::f32);
    setting("top_k", op.top_k, DType::i32);
    setting("top_p", op.top_p, DType::f32);
    setting("seeds", op.seeds, DType::i64);
    setting("positions", op.positions, DType::i32);
    if (op.scored) setting("scored", *op.scored, DType::i32);
    return check.device();
  }
  static bool is_empty(const Sample& op) { return op.ids.elements() == 0; }
  static void twin(const Sample& op) {
    const sampling::Call call(op);
    parallel_for(call.logits.rows, rows_per_piece(call.logits.columns),
                 [&](std::int64_t first, std::int64_t end) {
                   for (std::int64_t row = first; row < end; ++row) sampling::sample_row(call, row);
                 });
  }
  static auto kernels() { return sample_kernels(); }
  static TuningKey key(const Sample& op) {
    return {Sample::kName, op.logits.shape[0], {{{"vocabulary", op.logits.shape[1]}}}};
  }
};

SAMEBITS_DEFINE_OP(Sample);

}  // namespace samebits
