#pragma once

#include "ops/moe/router/op.hpp"
#include "ops/moe/stacked/op.hpp"

namespace samebits::moe {

bool fits_by_route(const StackedLayer& layer);

// If `routing` has logits, it is run first, within the same launches. The workspace of the other variants is
// enough.
void launch_by_route(const StackedLayer& layer, const router::Call& routing, const Launch& launch);

}  // namespace samebits::moe
