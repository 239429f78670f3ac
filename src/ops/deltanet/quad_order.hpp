// What the twin and the kernel of numerics version 1 share.
#pragma once

#include "ops/deltanet/order.hpp"

namespace samebits::deltanet {

SAMEBITS_HD bool ends_quad(int position) { return position % kQuad == kQuad - 1; }

// Turns a sum over a column as the quad found it into the sum after the quad's first `tokens` changes.
// `overlaps` are the sums of the same vector with those tokens' keys.
SAMEBITS_HD float caught_up(float sum, const float* overlaps, const float* changes, int tokens) {
  for (int i = 0; i < tokens; ++i) sum = std::fma(overlaps[i], changes[i], sum);
  return sum;
}

// Where a row of the matrix lies in a stored column: the chains' first halves, and then their second halves.
// Lanes that hold whole chains then move adjacent 16-byte pieces.
SAMEBITS_HD constexpr int place_in_quads(int row) {
  return row / 4 % 2 * (kSize / 2) + row / kChainTerms * 4 + row % 4;
}

}  // namespace samebits::deltanet
