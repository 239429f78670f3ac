#pragma once

#include "checkpoint/config.hpp"

namespace samebits {

// What a config says about how its weights are stored. Which modules are quantized is never taken from it.
struct Scheme {
  bool exl3 = false;
  bool fp8_beside_exl3 = false;
  bool mxfp4 = false;  // Experts may be.
  bool ue8m0 = false;  // FP8 scales are powers of two, so those that are computed must be too.
};

// Takes quantization_config, and refuses by name whatever is not supported.
Scheme take_scheme(Config& config);

}  // namespace samebits
