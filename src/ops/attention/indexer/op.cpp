// Checks and dispatch of the indexer's ops.
#include "ops/attention/indexer/op.hpp"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "core/workspace.hpp"
#include "ops/attention/indexer/kernels/variants.hpp"
#include "ops/rowwise/rows.hpp"
#include "samebits/indexer.hpp"
#include "samebits/top_k.hpp"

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

// Defined beside TopK's traits.
extern template Plan plan(const TopK&, const Launch&);
extern template Plan run(const TopK&, const Launch&);

namespace {

constexpr std::int64_t kMaxPieceScores = std::int64_t{1} << 24;
constexpr std::int64_t kMaxPieceRows = std::int64_t{1} << 16;

// IndexSelect scores a piece of the rows, takes their top k, and reuses the memory for the next piece.
// These are the buffers for one piece, at the start of a workspace. TopK gets what follows them.
class Pieces {
 public:
  explicit Pieces(const IndexSelect& op)
      : op_(op),
        columns_(std::max<std::int64_t>(op.max_kv_length / kIndexBlockTokens, 1)),
        pitch_(round_up(columns_, 32)),
        rows_(std::min({op.q.shape[0], kMaxPieceScores / pitch_, kMaxPieceRows})) {}

  [[nodiscard]] std::size_t buffer_bytes() const { return buffers(nullptr).bytes; }

  // Calls visit(scoring, selection) for each piece in turn.
  template <class Visit>
  void for_each(std::byte* memory, const Visit& visit) const {
    for (std::int64_t first = 0; first < op_.q.shape[0]; first += rows_) {
      const TopK top_k = selection(memory, first);
      visit(indexer::ScoreCall(op_, top_k.scores, top_k.lengths.value(), first), top_k);
    }
  }

  // The last piece may be shorter than the others, and so take another variant.
  [[nodiscard]] std::size_t top_k_bytes() const {
    // Planning reads no memory, but wants aligned addresses apart from the output's.
    const auto past_blocks = reinterpret_cast<std::uintptr_t>(op_.blocks.data) + op_.blocks.span_bytes();
    auto* memory = reinterpret_cast<std::byte*>(
        round_up(past_blocks, kAllocationAlignment));  // NOLINT(performance-no-int-to-ptr)
    const std::int64_t last = (op_.q.shape[0] - 1) / rows_ * rows_;
    return std::max(plan(selection(memory, 0)).workspace_bytes,
                    plan(selection(memory, last)).workspace_bytes);
  }

 private:
  struct Buffers {
    float* scores;
    int* lengths;
    std::size_t bytes;
  };

  [[nodiscard]] Buffers buffers(std::byte* memory) const {
    WorkspaceCursor cursor(memory);
    return {cursor.take<float>(rows_ * pitch_), cursor.take<int>(rows_), cursor.bytes()};
  }

  [[nodiscard]] TopK selection(std::byte* memory, std::int64_t first) const {
    const Buffers at = buffers(memory);
    const std::int64_t rows = std::min(rows_, op_.q.shape[0] - first);
    const Device device = op_.q.device;
    return {.scores = TensorView::packed(at.scores, DType::f32, {rows, pitch_}, device).slice(1, 0, columns_),
            .indices = op_.blocks.slice(0, first, rows),
            .lengths = TensorView::packed(at.lengths, DType::i32, {rows}, device)};
  }

  const IndexSelect& op_;
  std::int64_t columns_;
  std::int64_t pitch_;  // Rows start on cache lines.
  std::int64_t rows_;
};

}  // namespace

template <>
struct OpTraits<IndexSelect> {
  static Device check(const IndexSelect& op) {
    indexer::CallChecker check(IndexSelect::kName);
    indexer::check_scoring(check, op);
    check.written("blocks", op.blocks)
        .dtype(DType::i32)
        .rank(2)
        .shape({op.q.shape[0], op.blocks.shape[1]})
        .matrix();
    check.require(op.blocks.shape[1] <= TopK::kMaxChosen, "blocks has {} columns, past the limit of {}",
                  op.blocks.shape[1], TopK::kMaxChosen);
    return check.finish();
  }
  static bool is_empty(const IndexSelect& op) { return op.blocks.elements() == 0; }
  static void twin(const IndexSelect& op) {
    const Pieces pieces(op);
    const Tensor memory(DType::u8, {static_cast<std::int64_t>(pieces.buffer_bytes())});
    pieces.for_each(memory.as<std::byte>(), [](const indexer::ScoreCall& scoring, const TopK& selection) {
      indexer::scores_twin(scoring);
      run(selection);
    });
  }
  static std::span<const Variant<IndexSelect>> kernels() {
    static constexpr auto kVariants = indexer::variant_for_each_schedule<IndexSelect>(
        {.launch = select_on_gpu, .workspace_bytes = workspace_bytes});
    return kVariants;
  }
  static TuningKey key(const IndexSelect& op) { return indexer::scoring_key(op); }
  static std::string_view choose(const IndexSelect& op) { return indexer::tallest_filled_schedule(op); }

 private:
  static std::size_t workspace_bytes(const IndexSelect& op) {
    const Pieces pieces(op);
    return pieces.buffer_bytes() + pieces.top_k_bytes();
  }
  static void select_on_gpu(const IndexSelect& op, const Launch& launch) {
    const Pieces pieces(op);
    const Launch top_k_launch{.stream = launch.stream,
                              .workspace = launch.workspace.subspan(pieces.buffer_bytes()),
                              .max_sms = launch.max_sms};
    pieces.for_each(launch.workspace.data(), [&](const indexer::ScoreCall& scoring, const TopK& selection) {
      indexer::launch_scores(scoring, launch);
      run(selection, top_k_launch);
    });
  }
};

SAMEBITS_DEFINE_OP(IndexSelect);

}  // namespace samebits
