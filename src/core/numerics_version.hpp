#pragma once

#include "core/refuse.hpp"
#include "samebits/op.hpp"

namespace samebits {

inline void check_numerics_version(int version) {
  if (version < 1 || version > kNumericsVersion)
    refuse("there is no numerics version {}: the newest is {}", version, kNumericsVersion);
}

}  // namespace samebits
