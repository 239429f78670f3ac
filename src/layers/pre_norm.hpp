#pragma once

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

struct NormConfig {
  float epsilon = 1e-6F;
  bool adds_one = false;  // It multiplies by 1 + weight.

  static NormConfig take(Config& config, bool adds_one = false, double default_epsilon = 1e-6);
};

// One residual stream, which is normed.
std::unique_ptr<Connection> pre_norm(const Scope& module, const NormConfig& config);

}  // namespace samebits
