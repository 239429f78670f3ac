#include "ops/indexer/batch.hpp"

namespace samebits::indexer {

RowGroups group_rows(const Batch& batch, int most) {
  RowGroups groups;
  for (int request = 0; request < batch.requests; ++request) {
    const auto [in_order, run] = batch.entry(request);
    if (!in_order) return {.unowned_context = kInvalidRow};
    for (int skipped = 0; skipped < run.rows; skipped += most) groups.runs.push_back(run.part(skipped, most));
  }
  return groups;
}

}  // namespace samebits::indexer
