// The 4-bit float of NVFP4 and MXFP4: a sign in bit 3, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
#pragma once

#include <cstdint>

#include "numerics/formats.hpp"

namespace samebits {

SAMEBITS_HD float widen_e2m1(std::uint32_t code) {
  const float magnitude = detail::widen_magnitude<1, 1>(code & 7);
  return (code & 8) != 0 ? -magnitude : magnitude;
}

}  // namespace samebits
