// The variants of paged attention on wgmma.
#pragma once

#include "samebits/attention.hpp"

namespace samebits::attention::prefill {

bool supports(const PagedAttention& op);
void launch_freely(const PagedAttention& op, const Launch& launch);
// The two multiplying warpgroups take turns at the tensor cores, so that one weighs while the other
// multiplies.
void launch_in_turns(const PagedAttention& op, const Launch& launch);

}  // namespace samebits::attention::prefill
