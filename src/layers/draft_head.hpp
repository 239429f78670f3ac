// A model's own draft head (MTP): one more layer, whose row t takes the model's state at t and token t + 1,
// and predicts token t + 2.
#pragma once

#include <memory>
#include <string_view>

#include "layers/pre_norm.hpp"

namespace samebits {

struct DraftHead {
  // It makes the residual from the token's embedding, which is pass.normed, and the buffer kHeadState.
  std::unique_ptr<Step> join;
  Layer layer;  // Only its first step keeps anything in the cache.
  std::unique_ptr<Connection> last;
};

// Of a head's modules.
struct JoinNames {
  std::string_view embedding_norm;
  std::string_view state_norm;
  std::string_view projection;
  std::string_view state_projection;  // With several streams.
  bool shares_state_norm = false;     // Among those.
};

// projection([norm(embedding) | norm(state)]).
std::unique_ptr<Step> join_side_by_side(const Scope& head, const JoinNames& names, const NormConfig& norm);
// Each stream is projection(norm(embedding)) + state_projection(norm(that stream of the state)).
std::unique_ptr<Step> join_into_streams(const Scope& head, const JoinNames& names, const NormConfig& norm);

}  // namespace samebits
