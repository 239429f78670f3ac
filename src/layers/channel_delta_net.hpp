#pragma once

#include "checkpoint/config.hpp"
#include "layers/layer.hpp"

namespace samebits {

// A delta net with a decay for each key channel (KDA), in place of attention.
struct ChannelDeltaNetConfig {
  std::int64_t heads = 0;
  float least_log_decay = -5;
  float epsilon = 1e-6F;

  static ChannelDeltaNetConfig take(Config& config, float epsilon);
};

std::unique_ptr<Sublayer> channel_delta_net(const Scope& module, const ChannelDeltaNetConfig& config);

}  // namespace samebits
