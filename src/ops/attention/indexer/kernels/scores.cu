// Scoring on mma.sync, and the way from a schedule to its kernel.
#include "ops/attention/indexer/kernels/scores_kernel.cuh"

namespace samebits::indexer {

void launch_scores(const ScoreCall& call, const Launch& launch) {
  const Schedule& schedule = *std::ranges::find(kSchedules, launch.variant, &Schedule::name);
  if (schedule.rows == kQuadRows) return launch_rows<kQuadRows, false>(call, schedule, launch);
  if (schedule.sets != Sets::hopper) return launch_rows<16, false>(call, schedule, launch);
  (schedule.rows == 16 ? launch_rows<16, true> : launch_rows<64, true>)(call, schedule, launch);
}

}  // namespace samebits::indexer
