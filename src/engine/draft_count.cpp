#include "engine/draft_count.hpp"

namespace samebits {

std::vector<std::int64_t> count_drafts(std::span<const double> chances, std::int64_t most,
                                       const DraftCosts& costs) {
  const std::int64_t batch = std::ssize(chances);
  std::vector<std::int64_t> counts(batch);
  if (batch == 0) return counts;
  const double token_seconds =
      (costs.model.decoding(batch) + costs.cache_seconds) / static_cast<double>(batch);

  std::vector<std::int64_t> best = counts;
  std::vector<double> reached(batch, 1);  // The chance that all of its guesses so far are right.
  std::int64_t rows = batch;
  double saved = -DraftCosts::kWaitSeconds;
  double most_saved = 0;
  for (std::int64_t round = 0; round < most; ++round) {
    const double row_seconds =
        (costs.model.decoding(rows + batch) - costs.model.decoding(rows)) / static_cast<double>(batch);
    const std::int64_t rows_before = rows;
    for (std::int64_t i = 0; i < batch; ++i) {
      reached[i] *= chances[i];
      const double gain = reached[i] * token_seconds - row_seconds;
      if (counts[i] < round || gain <= 0) continue;
      saved += gain;
      ++counts[i];
      ++rows;
    }
    if (rows == rows_before) break;
    saved -= costs.drafter.decoding(rows - rows_before);
    if (saved > most_saved) {
      most_saved = saved;
      best = counts;
    }
  }
  return best;
}

}  // namespace samebits
