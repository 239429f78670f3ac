#pragma once

#include "ops/moe/exl3/op.hpp"
#include "ops/moe/router/op.hpp"

namespace samebits::exl3_moe {

bool fits_by_route(const Exl3Moe& op);

// If `routing` has logits, it is run first, within the same launches.
void launch_by_route(const Exl3Moe& op, const router::Call& routing, const Launch& launch);

}  // namespace samebits::exl3_moe
