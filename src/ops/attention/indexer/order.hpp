// The indexer's arithmetic, for the twins and the kernels alike. See docs/orders/indexer.md.
#pragma once

#include "core/portable.hpp"
#include "numerics/formats.hpp"
#include "ops/rowwise/norm/order.hpp"
#include "samebits/indexer.hpp"

namespace samebits::indexer {

static_assert(kIndexHeads == 4 && kIndexBlockTokens == 4, "the sums below have four terms");

SAMEBITS_HD float block_mean(float first, float second, float third, float fourth) {
  return ((first + second) + (third + fourth)) * 0.25F;
}

SAMEBITS_HD float scaled_by_norm(float x, float inverse, float weight) {
  return normalized(x, inverse, 1.0F + weight);
}

// Unlike fmaxf, it keeps a NaN.
SAMEBITS_HD float rectified(float dot) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(dot));
  return dot;
#else
  return dot <= 0.0F ? 0.0F : dot;
#endif
}

SAMEBITS_HD float block_score(float head0, float head1, float head2, float head3) {
  constexpr float kInverseRootOfHeadSize = 0x1.6a09e6p-4F;
  return narrow<float>(((rectified(head0) + rectified(head1)) + (rectified(head2) + rectified(head3))) *
                       kInverseRootOfHeadSize);
}

}  // namespace samebits::indexer
