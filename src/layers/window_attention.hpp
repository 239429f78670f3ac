#pragma once

#include <cstdint>
#include <memory>

#include "layers/layer.hpp"
#include "samebits/rope.hpp"

namespace samebits {

// Grouped-query attention with keys of 192 and values of 128, over all tokens or over a window. A window's
// tokens lie in a ring, so such a layer has no pages.
struct WindowAttentionConfig {
  static constexpr std::int64_t kKeySize = 192;
  static constexpr std::int64_t kValueSize = 128;

  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  RopeConfig rope;          // Of the first 64 values.
  std::int64_t window = 0;  // Zero: all tokens.
  bool has_sinks = false;
  float value_scale = 1;
  std::int64_t shards = 1;  // Of qkv_proj, where the checkpoint has that.
};

std::unique_ptr<Sublayer> window_attention(const Scope& module, const WindowAttentionConfig& config);

}  // namespace samebits
