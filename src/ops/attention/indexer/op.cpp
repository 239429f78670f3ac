// IndexSelect scores a piece of the rows, takes their top k, and reuses the memory for the next piece.
#include <algorithm>

#include "core/dispatch.hpp"
#include "core/workspace.hpp"
#include "ops/indexer/checks.hpp"
#include "ops/indexer/score_variants.hpp"
#include "samebits/top_k.hpp"

namespace samebits {

// Defined beside TopK's traits.
extern template Plan plan(const TopK&, const Launch&);
extern template Plan run(const TopK&, const Launch&);

namespace {

constexpr std::int64_t kMaxPieceScores = std::int64_t{1} << 24;
constexpr std::int64_t kMaxPieceRows = std::int64_t{1} << 16;

// The buffers for one piece, at the start of a workspace. TopK gets what follows them.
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
