#pragma once

#include <cstdint>

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

// SwiGLU within swiglu_limit.
Activation take_limited_swiglu(Config& config);

// down(activation(gate(x), up(x))).
struct MlpConfig {
  std::int64_t intermediate = 0;
  bool has_bias = false;
  Activation activation;
  ProjectionNames names = kUsualProjections;
  bool gathers = true;  // As in Linear.

  static MlpConfig take(Config& config) { return {config.size("intermediate_size")}; }
};

std::unique_ptr<Sublayer> mlp(const Scope& module, const MlpConfig& config);
// As a part of another sublayer, whose scratch it continues.
std::unique_ptr<Sublayer> mlp(const Scope& module, const MlpConfig& config, Layout::Scratch& scratch);

}  // namespace samebits
