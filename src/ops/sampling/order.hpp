// The selection rule, for the twin and the kernels alike. See docs/orders/sampling.md.
#pragma once

#include "core/portable.hpp"
#include "numerics/formats.hpp"

namespace samebits {

// The largest logit of those offered, which must come in ascending order of index.
struct BestLogit {
  float value = float_from_bits(kNanF32);  // NaN until a number is offered.
  int index = 0;

  SAMEBITS_HD void offer(float logit, int at) {
    if (!is_nan(logit) && !(logit <= value)) {
      value = logit;
      index = at;
    }
  }
};

}  // namespace samebits
