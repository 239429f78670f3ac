// GLM-5: DeepSeek-V3.2 with other sizes, and layers that take over an earlier one's lists.
#include <fmt/core.h>

#include "models/architecture.hpp"
#include "models/shared/deepseek.hpp"

namespace samebits::architectures {
namespace {

// A config may say it in three ways, and the first that it has counts.
std::set<std::int64_t> take_sharing_layers(Config& config, const ModelSizes& sizes) {
  auto layers = take_layers_of_kind(config, sizes, "indexer_types", "shared", {"full"});
  const Json pattern = config.take("index_topk_pattern");
  const std::int64_t period = config.size("index_topk_freq", 1);
  const std::int64_t offset = config.count("index_skip_topk_offset", 2);
  if (!layers) {
    const std::string letters = pattern.is_string() ? pattern.get<std::string>() : "";
    if (!pattern.is_null() &&
        (std::ssize(letters) != sizes.layers || letters.find_first_not_of("FS") != std::string::npos))
      config.refuse_option("index_topk_pattern",
                           fmt::format("must be {} letters F or S, not {}", sizes.layers, brief(pattern)));
    layers.emplace();
    for (std::int64_t layer = 0; layer < sizes.layers; ++layer) {
      if (pattern.is_null() ? std::max<std::int64_t>(layer - offset + 1, 0) % period != 0
                            : letters[layer] == 'S')
        layers->insert(layer);
    }
  }
  if (layers->contains(0)) config.refuse_option("indexer_types", "leaves the first layer without an indexer");
  config.means("sharing_layers", *layers, {"index_topk_freq", "index_skip_topk_offset"});
  return *layers;
}

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config, /*adds_one=*/false, 1e-5);
  auto self_attention = LatentAttentionConfig::take(
      config, sizes, norm, {.heads = 64, .query_rank = 2048, .plain_size = 192, .value_size = 256});
  deepseek::take_indexer(config, sizes, self_attention, 32, /*interleaved_by_default=*/true);
  config.drop({"index_share_for_mtp_iteration"});  // It only allows a draft head to save work.
  const auto feed_forward = deepseek::FeedForward::take(config, sizes, {.scale = 2.5F});
  return deepseek::blueprint(sizes, norm, self_attention, feed_forward, take_sharing_layers(config, sizes));
}

}  // namespace

Architecture glm_moe_dsa() { return {.class_stem = "GlmMoeDsa", .default_context = 202752, .read = read}; }

}  // namespace samebits::architectures
