// Dense latent attention on a cache that is divided by pages. Each rank takes all heads through its own
// segments, and sends their sums to the ranks that hold the heads.
#pragma once

#include <cstdint>

#include "runtime/executor.hpp"
#include "samebits/latent_attention.hpp"

namespace samebits {

// `op` has this rank's heads, and its own pages as the cache.
void attend_by_segments(Executor& execute, const Shares& heads, const LatentAttention& op);
// What a rank then receives, at most.
std::int64_t bytes_by_segments(const Shares& heads, const LatentAttention& op);

}  // namespace samebits
