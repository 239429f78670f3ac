// Several residual streams, which are mixed into each sublayer's input in place of a norm.
#pragma once

#include <cstdint>

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

struct HyperConnectionConfig {
  std::int64_t rank = 0;
  float epsilon = 1e-6F;

  // It gives `sizes` its streams.
  static HyperConnectionConfig take(Config& config, ModelSizes& sizes, float epsilon);
};

// Starts every stream as the token's embedding.
void embed_into_streams(const Forward& pass, const TensorView& table);

std::unique_ptr<Connection> hyper_connection(const Scope& module, const HyperConnectionConfig& config);
// Before the head, whose output is not injected.
std::unique_ptr<Connection> last_hyper_connection(const Scope& module, const HyperConnectionConfig& config);

// How much of pass.pending each stream takes, which the connection before it has worked out.
ColumnsHandle declare_injection(Layout& layout);

}  // namespace samebits
