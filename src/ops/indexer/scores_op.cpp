#include "core/dispatch.hpp"
#include "ops/indexer/checks.hpp"
#include "ops/indexer/score_variants.hpp"

namespace samebits {

template <>
struct OpTraits<IndexScores> {
  static Device check(const IndexScores& op) {
    indexer::CallChecker check(IndexScores::kName);
    indexer::check_scoring(check, op);
    check.written("scores", op.scores)
        .dtype(DType::f32)
        .rank(2)
        .shape({op.q.shape[0], op.scores.shape[1]})
        .matrix();
    const std::int64_t blocks = op.max_kv_length / kIndexBlockTokens;
    check.require(op.scores.shape[1] >= blocks, "scores has {} columns, but max_kv_length {} needs {}",
                  op.scores.shape[1], op.max_kv_length, blocks);
    check.written("lengths", op.lengths).dtype(DType::i32).shape({op.q.shape[0]}).packed();
    return check.finish();
  }
  static bool is_empty(const IndexScores& op) { return op.q.shape[0] == 0; }
  static void twin(const IndexScores& op) { indexer::scores_twin({op, op.scores, op.lengths}); }
  static std::span<const Variant<IndexScores>> kernels() {
    static constexpr auto kVariants =
        indexer::variant_for_each_schedule<IndexScores>({.launch = score_on_gpu});
    return kVariants;
  }
  static TuningKey key(const IndexScores& op) { return indexer::scoring_key(op); }
  static std::string_view choose(const IndexScores& op) { return indexer::tallest_filled_schedule(op); }

 private:
  static void score_on_gpu(const IndexScores& op, const Launch& launch) {
    indexer::launch_scores({op, op.scores, op.lengths}, launch);
  }
};

SAMEBITS_DEFINE_OP(IndexScores);

}  // namespace samebits
