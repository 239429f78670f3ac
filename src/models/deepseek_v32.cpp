// DeepSeek-V3.2: V3 with an indexer in every layer.
#include "models/architecture.hpp"
#include "models/shared/deepseek.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  auto self_attention = LatentAttentionConfig::take(config, sizes, norm, deepseek::kAttention);
  deepseek::take_indexer(config, sizes, self_attention, 64, /*interleaved_by_default=*/false);
  return deepseek::blueprint(sizes, norm, self_attention,
                             deepseek::FeedForward::take(config, sizes, deepseek::kRouter));
}

}  // namespace

Architecture deepseek_v32() { return {.class_stem = "DeepseekV32", .default_context = 163840, .read = read}; }

}  // namespace samebits::architectures
