#include "engine/token_feed.hpp"

#include "core/host_link.hpp"

namespace samebits {

void TokenFeed::add(const Token* source, std::int64_t row) {
  if (!runs_.empty()) {
    Run& run = runs_.back();
    const std::int64_t spacing = run.count == 1 ? row - run.row : run.spacing;
    if (source == run.source + run.count && spacing > 0 && row == run.row + run.count * spacing) {
      run.spacing = spacing;
      ++run.count;
      return;
    }
  }
  runs_.push_back({source, row});
}

void TokenFeed::queue(const TensorView& ids, Stream stream) const {
  for (const Run& run : runs_) {
    const auto column = [&](const Token* first, std::int64_t spacing) {
      return TensorView::packed(first, DType::i32, {run.count, spacing}, ids.device).slice(1, 0, 1);
    };
    queue_copy(column(run.source, 1), column(ids.as<Token>() + run.row, run.spacing), stream);
  }
}

}  // namespace samebits
