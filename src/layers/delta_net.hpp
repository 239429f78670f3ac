#pragma once

#include <cstdint>

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

// A gated delta net, in place of attention.
struct DeltaNetConfig {
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  float epsilon = 1e-6F;
  NormGate gate = NormGate::silu;

  static DeltaNetConfig take(Config& config, float epsilon);
};

std::unique_ptr<Sublayer> delta_net(const Scope& module, const DeltaNetConfig& config);

}  // namespace samebits
