// Checks and twin of the greedy choice.
#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "ops/rows/rows.hpp"
#include "ops/sampling/kernels.hpp"
#include "ops/sampling/order.hpp"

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

}  // namespace samebits
