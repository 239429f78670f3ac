#pragma once

#include <cstdint>

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

// A mixture of experts with a softmax router, in place of an MLP.
struct ExpertsConfig {
  std::int64_t experts = 0;
  std::int64_t experts_per_token = 0;
  std::int64_t intermediate = 0;
  bool renormalize = false;              // A token's chosen weights add up to one.
  std::int64_t shared_intermediate = 0;  // If not zero, there is a shared expert, with a sigmoid gate.

  // All but the shared expert.
  static ExpertsConfig take(Config& config, bool renormalizes_by_default);
};

std::unique_ptr<Sublayer> experts(const Scope& module, const ExpertsConfig& config);

}  // namespace samebits
