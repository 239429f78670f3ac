// Checks and dispatch of the indexer's ops.
#include "ops/attention/indexer/op.hpp"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/attention/indexer/kernels/variants.hpp"
#include "ops/attention/selection_pieces.hpp"
#include "ops/rowwise/rows.hpp"
#include "samebits/indexer.hpp"

namespace samebits::indexer {

class CallChecker : public OverlapChecker {
 public:
  using OverlapChecker::OverlapChecker;

  // [outer, inner, 128] floats in aligned rows that do not overlap.
  void heads(std::string_view name, const TensorView& view);

  // Everything that Batch relies on, for an op whose q and index_cache were named to read() or written().
  template <class Op>
  void batch(const Op& op) {
    queries_and_cache(op.q, op.index_cache);
    indices("kv_last_page_len", op.kv_last_page_len);
    indices("qo_indptr", op.qo_indptr).shape({op.kv_last_page_len.shape[0] + 1});
    indices("kv_indptr", op.kv_indptr).shape(op.qo_indptr.shape);
    indices("kv_indices", op.kv_indices);
  }
  Argument indices(std::string_view name, const TensorView& view);

 private:
  void queries_and_cache(const TensorView& q, const TensorView& index_cache);
};

// The inputs of IndexScores or IndexSelect.
template <class Op>
void check_scoring(CallChecker& check, const Op& op) {
  constexpr std::int64_t kMaxKvLength = std::int64_t{1} << 22;
  check.read("index_cache", op.index_cache).dtype(kHalfTypes);
  check.read("q", op.q).dtype(op.index_cache.dtype);
  check.batch(op);
  check.require(op.max_kv_length >= 1 && op.max_kv_length <= kMaxKvLength,
                "max_kv_length must be from 1 to {}, not {}", kMaxKvLength, op.max_kv_length);
}

void CallChecker::heads(std::string_view name, const TensorView& view) {
  tensor(name, view).rank(3).shape(with_last(view.shape, kIndexHeadSize));
  check_head_rows(*this, name, view).aligned(16);
}

Argument CallChecker::indices(std::string_view name, const TensorView& view) {
  return read(name, view).dtype(DType::i32).rank(1).packed().matrix();
}

void CallChecker::queries_and_cache(const TensorView& q, const TensorView& index_cache) {
  heads("q", q);
  require(q.shape[1] == kIndexHeads, "q must have {} heads, not {}", kIndexHeads, q.shape[1]);
  heads("index_cache", index_cache);
  const std::int64_t blocks = index_cache.shape[1];
  require(blocks > 0 && blocks % 4 == 0 && blocks <= kMaxExtent / kIndexBlockTokens,
          "index_cache's pages must hold a multiple of 4 blocks (16 tokens), up to 2^28, not {}", blocks);
}

}  // namespace samebits::indexer

namespace samebits {

template <>
struct OpTraits<IndexPrepare> {
  static Device check(const IndexPrepare& op) {
    constexpr std::int64_t kMaxPositions = std::int64_t{1} << 24;
    constexpr std::int64_t kMaxRingSize = 256;
    indexer::CallChecker check(IndexPrepare::kName);
    check.written("q_out", op.q_out);
    check.tensor("q", op.q);
    if (!same_view(op.q_out, op.q)) check.read("q", op.q);
    check.written("index_cache", op.index_cache);
    check.batch(op);
    check.tensor("q_out", op.q_out).shape(op.q.shape);
    check.heads("q_out", op.q_out);

    const auto floats = [&](std::string_view name, const TensorView& view, const Dims& shape) {
      check.read(name, view).dtype(kFloatTypes).shape(shape).matrix().aligned(16);
    };
    floats("k", op.k, {op.q.shape[0], kIndexHeadSize});
    floats("q_weight", op.q_weight, {kIndexHeadSize});
    floats("k_weight", op.k_weight, {kIndexHeadSize});
    check.require(std::isfinite(op.epsilon) && op.epsilon >= 0,
                  "epsilon must be finite and not negative, not {}", op.epsilon);

    check.read("rope_table", op.rope_table).dtype(DType::f32).rank(2).matrix().aligned(16);
    const Dims& table = op.rope_table.shape;
    check.require(table[0] <= kMaxPositions, "rope_table has {} positions, past the limit of {}", table[0],
                  kMaxPositions);
    check.require(table[1] % 16 == 0 && table[1] <= kIndexHeadSize,
                  "rope_table's width must be a multiple of 16, up to {}, not {}", kIndexHeadSize, table[1]);

    check.indices("ring_ids", op.ring_ids).shape(op.kv_last_page_len.shape);
    check.written("raw_keys", op.raw_keys).dtype(op.k.dtype);
    check.heads("raw_keys", op.raw_keys);
    check.require(op.raw_keys.shape[1] >= kIndexBlockTokens - 1 && op.raw_keys.shape[1] <= kMaxRingSize,
                  "raw_keys' rings must hold {} to {} keys, not {}", kIndexBlockTokens - 1, kMaxRingSize,
                  op.raw_keys.shape[1]);
    return check.finish();
  }
  static bool is_empty(const IndexPrepare& op) { return op.q.shape[0] == 0; }
  static void twin(const IndexPrepare& op) { indexer::prepare_twin(indexer::PrepareCall(op)); }
  static auto kernels() { return indexer::prepare_kernels(); }
};

SAMEBITS_DEFINE_OP(IndexPrepare);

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

template <>
struct OpTraits<IndexSelect> {
  static Device check(const IndexSelect& op) {
    indexer::CallChecker check(IndexSelect::kName);
    indexer::check_scoring(check, op);
    attention::check_selection(check, "blocks", op.blocks, op.q.shape[0]);
    return check.finish();
  }
  static bool is_empty(const IndexSelect& op) { return op.blocks.elements() == 0; }
  static void twin(const IndexSelect& op) {
    const auto score = [&](const TensorView& scores, const TensorView& lengths, std::int64_t first) {
      indexer::scores_twin({op, scores, lengths, first});
    };
    pieces_of(op).select(score, {});
  }
  static std::span<const Variant<IndexSelect>> kernels() {
    static constexpr auto kVariants = indexer::variant_for_each_schedule<IndexSelect>(
        {.launch = select_on_gpu, .workspace_bytes = workspace_bytes});
    return kVariants;
  }
  static TuningKey key(const IndexSelect& op) { return indexer::scoring_key(op); }
  static std::string_view choose(const IndexSelect& op) { return indexer::tallest_filled_schedule(op); }

 private:
  static attention::SelectionPieces pieces_of(const IndexSelect& op) {
    return {op.blocks, std::max<std::int64_t>(op.max_kv_length / kIndexBlockTokens, 1)};
  }
  static std::size_t workspace_bytes(const IndexSelect& op) { return pieces_of(op).workspace_bytes(); }
  static void select_on_gpu(const IndexSelect& op, const Launch& launch) {
    const auto score = [&](const TensorView& scores, const TensorView& lengths, std::int64_t first) {
      indexer::launch_scores({op, scores, lengths, first}, launch);
    };
    pieces_of(op).select(score, launch);
  }
};

SAMEBITS_DEFINE_OP(IndexSelect);

}  // namespace samebits
