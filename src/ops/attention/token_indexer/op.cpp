#include "ops/attention/token_indexer/op.hpp"

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/attention/selection_pieces.hpp"
#include "ops/rowwise/norm/op.hpp"

namespace samebits {
namespace {

void check_keys_and_queries(Checker& check, const TensorView& index_cache, const TensorView& q) {
  attention::check_token_rows(check, "index_cache", index_cache);
  check.tensor("index_cache", index_cache)
      .dtype(kHalfTypes)
      .shape(with_last(index_cache.shape, kTokenKeySize));
  attention::check_query_heads(check, q, index_cache.dtype, kTokenKeySize);
}

template <class Op>
void check_scoring(OverlapChecker& check, const Op& op) {
  check_keys_and_queries(check, op.index_cache, op.q);
  const std::int64_t heads = op.q.shape[1];
  check.require(heads % 8 == 0 && heads <= kMaxTokenIndexHeads,
                "q must have a multiple of 8 heads, up to {}, not {}", kMaxTokenIndexHeads, heads);
  check.read("q", op.q);
  check.read("weights", op.weights).dtype(kFloatTypes).shape({op.q.shape[0], heads}).matrix();
  check.read("index_cache", op.index_cache);
  attention::check_places(check, op.places, op.q.shape[0]);
}

}  // namespace

template <>
struct OpTraits<KeyNorm> {
  static Device check(const KeyNorm& op) {
    OverlapChecker check(KeyNorm::kName);
    attention::check_heads(check, "k", op.k, 2).dtype(kHalfTypes).matrix();
    check.written("k", op.k).shape({op.k.shape[0], kTokenKeySize});
    check.read("weight", op.weight).dtype(kFloatTypes).shape({kTokenKeySize}).matrix();
    check.read("bias", op.bias).dtype(kFloatTypes).shape({kTokenKeySize}).matrix();
    check_epsilon(check, op.epsilon);
    return check.finish();
  }
  static bool is_empty(const KeyNorm& op) { return op.k.shape[0] == 0; }
  static void twin(const KeyNorm& op) { token_indexer::norm_twin(op); }
  static auto kernels() { return token_indexer::norm_variants(); }
};

template <>
struct OpTraits<TokenKeyWrite> {
  static Device check(const TokenKeyWrite& op) {
    OverlapChecker check(TokenKeyWrite::kName);
    check_keys_and_queries(check, op.index_cache, op.q);
    check.written("q", op.q);
    check.written("index_cache", op.index_cache);
    attention::check_distinct_heads(check, "q", op.q);
    attention::check_distinct_heads(check, "index_cache", op.index_cache);
    check.read("k", op.k).dtype(op.q.dtype).shape({op.q.shape[0], kTokenKeySize}).matrix();
    check.read("weight", op.weight).dtype(kFloatTypes).shape({kTokenKeySize}).matrix();
    check.read("bias", op.bias).dtype(kFloatTypes).shape({kTokenKeySize}).matrix();
    attention::check_new_rows(check, op.positions, op.table, op.slots, op.q.shape[0]);
    check_epsilon(check, op.epsilon);
    return check.finish();
  }
  static bool is_empty(const TokenKeyWrite& op) { return op.q.shape[0] == 0; }
  static void twin(const TokenKeyWrite& op) { token_indexer::write_twin(op); }
  static auto kernels() { return token_indexer::write_variants(); }
};

template <>
struct OpTraits<TokenScores> {
  static Device check(const TokenScores& op) {
    OverlapChecker check(TokenScores::kName);
    check_scoring(check, op);
    check.written("scores", op.scores)
        .dtype(DType::f32)
        .rank(2)
        .shape({op.q.shape[0], op.scores.shape[1]})
        .matrix();
    check.require(op.scores.shape[1] >= 1 && op.scores.shape[1] <= TopK::kMaxScores,
                  "scores must have 1 to {} columns, not {}", TopK::kMaxScores, op.scores.shape[1]);
    check.written("lengths", op.lengths).dtype(DType::i32).shape({op.q.shape[0]}).packed();
    return check.finish();
  }
  static bool is_empty(const TokenScores& op) { return op.q.shape[0] == 0; }
  static void twin(const TokenScores& op) { token_indexer::scores_twin(op); }
  static auto kernels() { return token_indexer::scores_variants(); }
};

SAMEBITS_DEFINE_OP(KeyNorm);
SAMEBITS_DEFINE_OP(TokenKeyWrite);
SAMEBITS_DEFINE_OP(TokenScores);

template <>
struct OpTraits<TokenSelect> {
  static Device check(const TokenSelect& op) {
    OverlapChecker check(TokenSelect::kName);
    check_scoring(check, op);
    attention::check_selection(check, "tokens", op.tokens, op.q.shape[0]);
    attention::check_max_kv_length(check, op.max_kv_length, TopK::kMaxScores);
    return check.finish();
  }
  static bool is_empty(const TokenSelect& op) { return op.tokens.elements() == 0; }
  static void twin(const TokenSelect& op) { select(op, {}); }
  static std::span<const Variant<TokenSelect>> kernels() {
    static constexpr Variant<TokenSelect> kVariant{
        "pieces", select, nullptr, [](const TokenSelect& op) {
          return attention::SelectionPieces(op.tokens, op.max_kv_length).workspace_bytes();
        }};
    return {&kVariant, 1};
  }

 private:
  static void select(const TokenSelect& op, const Launch& launch) {
    const auto score = [&](const TensorView& scores, const TensorView& lengths, std::int64_t first) {
      const auto own = [&](const TensorView& rows) { return rows.slice(0, first, scores.shape[0]); };
      const auto& [positions, requests, kv_indptr, kv_indices] = op.places;
      run(TokenScores{own(op.q),
                      own(op.weights),
                      op.index_cache,
                      {own(positions), own(requests), kv_indptr, kv_indices},
                      scores,
                      lengths},
          {.stream = launch.stream, .max_sms = launch.max_sms});
    };
    attention::SelectionPieces(op.tokens, op.max_kv_length).select(score, launch);
  }
};

SAMEBITS_DEFINE_OP(TokenSelect);

}  // namespace samebits
