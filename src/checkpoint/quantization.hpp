#pragma once

#include "checkpoint/fp8_layout.hpp"

namespace samebits {

// What a config says about how its weights are stored.
struct Quantization {
  Fp8Scheme fp8;
  bool exl3 = false;
};

// Takes quantization_config, and refuses by name whatever is not supported.
Quantization take_quantization(Config& config);

}  // namespace samebits
