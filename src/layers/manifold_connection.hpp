// Four residual streams that are mixed by a doubly stochastic matrix around each sublayer (mHC).
#pragma once

#include "layers/pre_norm.hpp"

namespace samebits {

struct ManifoldConfig {
  NormConfig norm;
  float epsilon = 1e-6F;
  int rounds = 20;

  // It gives `sizes` its streams.
  static ManifoldConfig take(Config& config, ModelSizes& sizes, const NormConfig& norm);
};

// Its tensors are `stem` with _fn, _base and _scale, and the module `norm` follows it.
std::unique_ptr<Connection> manifold_connection(const Scope& layer, std::string_view stem,
                                                std::string_view norm, const ManifoldConfig& config);

// Before the head. Without a stem it takes the streams' mean.
std::unique_ptr<Connection> last_manifold_connection(const Scope& model, std::string_view stem,
                                                     const ManifoldConfig& config);

}  // namespace samebits
