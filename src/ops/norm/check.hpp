// Checks shared by the ops that hold an RMSNorm.
#pragma once

#include <cmath>

#include "core/check.hpp"
#include "ops/norm/order.hpp"

namespace samebits {

inline void check_epsilon(const Checker& check, float epsilon) {
  check.require(std::isfinite(epsilon) && epsilon >= 0, "epsilon must be finite and not negative, not {}",
                epsilon);
}

inline void check_norm_input(const Checker& check, const TensorView& x, bool has_delta) {
  check.require(x.shape[-1] <= kMaxNormWidth, "x has rows of {}, past the limit of {}", x.shape[-1],
                kMaxNormWidth);
  check.require(!has_delta || x.dtype == DType::f32, "x must be f32 to take a delta, not {}",
                to_string(x.dtype));
}

}  // namespace samebits
