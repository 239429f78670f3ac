#include "ops/attention/selection_pieces.hpp"

#include <algorithm>

#include "core/workspace.hpp"

namespace samebits::attention {
namespace {

constexpr std::int64_t kMaxPieceScores = std::int64_t{1} << 24;
constexpr std::int64_t kMaxPieceRows = std::int64_t{1} << 16;

}  // namespace

SelectionPieces::SelectionPieces(const TensorView& indices, std::int64_t columns)
    : indices_(indices),
      columns_(columns),
      pitch_(round_up(columns, 32)),
      rows_(std::min({indices.shape[0], kMaxPieceScores / pitch_, kMaxPieceRows})) {}

SelectionPieces::Buffers SelectionPieces::buffers(std::byte* memory) const {
  WorkspaceCursor cursor(memory);
  return {cursor.take<float>(rows_ * pitch_), cursor.take<int>(rows_), cursor.bytes()};
}

TopK SelectionPieces::selection(std::byte* memory, std::int64_t first) const {
  const Buffers at = buffers(memory);
  const std::int64_t rows = std::min(rows_, indices_.shape[0] - first);
  return {
      .scores =
          TensorView::packed(at.scores, DType::f32, {rows, pitch_}, indices_.device).slice(1, 0, columns_),
      .indices = indices_.slice(0, first, rows),
      .lengths = TensorView::packed(at.lengths, DType::i32, {rows}, indices_.device)};
}

// The last piece may be shorter than the others, and so take another variant.
std::size_t SelectionPieces::workspace_bytes() const {
  // Planning reads no memory, but wants aligned addresses apart from the output's.
  const auto past_indices = reinterpret_cast<std::uintptr_t>(indices_.data) + indices_.span_bytes();
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto* memory = reinterpret_cast<std::byte*>(round_up(past_indices, kAllocationAlignment));
  const std::int64_t last = (indices_.shape[0] - 1) / rows_ * rows_;
  return buffers(nullptr).bytes +
         std::max(plan(selection(memory, 0)).workspace_bytes, plan(selection(memory, last)).workspace_bytes);
}

void SelectionPieces::select(const Score& score, const Launch& launch) const {
  const std::size_t bytes = buffers(nullptr).bytes;
  const bool on_gpu = indices_.device.is_cuda();
  const Tensor own(DType::u8, {on_gpu ? 0 : static_cast<std::int64_t>(bytes)});
  const std::span<std::byte> memory = on_gpu ? launch.workspace : std::span(own.as<std::byte>(), bytes);
  for (std::int64_t first = 0; first < indices_.shape[0]; first += rows_) {
    const TopK top_k = selection(memory.data(), first);
    score(top_k.scores, top_k.lengths.value_or(TensorView{}), first);
    run(top_k, {.stream = launch.stream, .workspace = memory.subspan(bytes), .max_sms = launch.max_sms});
  }
}

void check_selection(OverlapChecker& check, std::string_view name, const TensorView& indices,
                     std::int64_t rows) {
  check.written(name, indices).dtype(DType::i32).rank(2).shape({rows, indices.shape[1]}).matrix();
  check.require(indices.shape[1] <= TopK::kMaxChosen, "{} has {} columns, past the limit of {}", name,
                indices.shape[1], TopK::kMaxChosen);
}

}  // namespace samebits::attention
