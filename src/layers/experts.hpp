#pragma once

#include <cstdint>

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

// A mixture of experts in place of an MLP.
struct ExpertsConfig {
  std::int64_t experts = 0;
  std::int64_t experts_per_token = 0;
  std::int64_t intermediate = 0;
  bool renormalize = false;              // A token's chosen weights add up to one.
  std::int64_t shared_intermediate = 0;  // If not zero, there is a shared expert.
  bool gates_shared = true;              // By a sigmoid. Its module's name differs too.

  // In place of a softmax: scores with a bias that only steers the choice. See Route.
  struct BiasedRouter {
    int groups = 1;
    int top_groups = 1;
    float scale = 1;
    Scoring scoring = Scoring::sigmoid;
    std::string_view bias = "gate.e_score_correction_bias";
  };
  std::optional<BiasedRouter> biased;
  bool hashes = false;  // A table gives each token its experts, and that router has no bias.

  Activation activation;
  ProjectionNames names = kUsualProjections;
  int headroom = 0;  // See StoredExperts.

  // All but the shared expert.
  static ExpertsConfig take(Config& config, bool renormalizes_by_default);
  // DeepSeek's and GLM's, with the shared expert.
  static ExpertsConfig take_biased(Config& config, const BiasedRouter& defaults,
                                   std::int64_t default_shared = 1);
};

std::unique_ptr<Sublayer> experts(const Scope& module, const ExpertsConfig& config);

}  // namespace samebits
