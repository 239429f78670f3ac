// DeepSeek-V3 and R1: latent attention, and experts with a shared one.
#include "models/architecture.hpp"
#include "models/shared/deepseek.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  const auto self_attention = LatentAttentionConfig::take(config, sizes, norm, deepseek::kAttention);
  return deepseek::blueprint(sizes, norm, self_attention,
                             deepseek::FeedForward::take(config, sizes, deepseek::kRouter));
}

}  // namespace

Architecture deepseek_v3() { return {.class_stem = "DeepseekV3", .default_context = 4096, .read = read}; }

}  // namespace samebits::architectures
