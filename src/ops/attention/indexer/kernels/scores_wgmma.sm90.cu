// Scoring on wgmma.
#include "ops/attention/indexer/kernels/scores_kernel.cuh"

namespace samebits::indexer {

template void launch_rows<16, true>(const ScoreCall&, const Schedule&, const Launch&);
template void launch_rows<64, true>(const ScoreCall&, const Schedule&, const Launch&);

}  // namespace samebits::indexer
