#include "models/shared/qwen.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "models/shared/layer_lists.hpp"

namespace samebits::qwen {
namespace {

// As in transformers, a listed layer that the model lacks has no effect.
std::set<std::int64_t> take_layer_list(Config& config, const std::string& key) {
  const Json list = config.take(key);
  if (list.is_null()) return {};
  const auto is_layer = [](const Json& value) { return value.is_number_unsigned(); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_layer))
    config.refuse_option(key, "must be a list of layer numbers, not " + brief(list));
  return list.get<std::set<std::int64_t>>();
}

}  // namespace

void take_windows(Config& config) {
  config.allow_only("use_sliding_window", false);
  config.drop({"sliding_window", "max_window_layers"});
}

AttentionConfig take_normed_attention(Config& config, ModelSizes& sizes, const NormConfig& norm,
                                      const AttentionConfig::Defaults& defaults) {
  take_windows(config);
  AttentionConfig attention = AttentionConfig::take(config, sizes, defaults);
  attention.qkv_bias = attention.out_bias = config.flag("attention_bias", false);
  attention.qk_norm = norm;
  return attention;
}

FeedForward FeedForward::take(Config& config, const ModelSizes& sizes) {
  FeedForward layers{.sparse = ExpertsConfig::take(config, false)};
  const std::int64_t step = config.size("decoder_sparse_step", 1);
  const std::set<std::int64_t> listed = take_layer_list(config, "mlp_only_layers");
  for (std::int64_t layer = step - 1; layer < sizes.layers; layer += step) {
    if (!listed.contains(layer)) layers.sparse_layers.insert(layer);
  }
  config.means("sparse_layers", layers.sparse_layers, {"decoder_sparse_step"});
  if (std::ssize(layers.sparse_layers) < sizes.layers) layers.dense = MlpConfig::take(config);
  config.drop({"intermediate_size"});
  return layers;
}

std::unique_ptr<Sublayer> FeedForward::load(const Scope& module, std::int64_t layer) const {
  return sparse_layers.contains(layer) ? experts(module, sparse) : mlp(module, dense);
}

std::set<std::int64_t> take_delta_layers(Config& config, const ModelSizes& sizes,
                                         const std::vector<Json>& attention_names) {
  const std::int64_t interval = config.size("full_attention_interval", 4);
  const std::set<std::int64_t> found =
      take_layers_of_kind(config, sizes, "layer_types", "linear_attention", attention_names)
          .value_or(layers_where(sizes, [&](std::int64_t layer) { return (layer + 1) % interval != 0; }));
  config.means("linear_attention_layers", found, {"full_attention_interval"});
  config.drop({"mtp*"});  // The tensors say whether there is a draft head.
  return found;
}

AttentionConfig take_gated_attention(Config& config, ModelSizes& sizes, const NormConfig& norm,
                                     double partial_rotary_factor) {
  AttentionConfig attention = take_normed_attention(
      config, sizes, norm, {.head_size = 256, .partial_rotary_factor = partial_rotary_factor});
  config.allow_only("attn_output_gate", true);
  attention.gated = true;
  return attention;
}

ExpertsConfig take_hybrid_experts(Config& config) {
  config.allow_only("decoder_sparse_step", 1);
  config.allow_only("mlp_only_layers", Json::array());
  config.drop({"intermediate_size"});
  ExpertsConfig experts = ExpertsConfig::take(config, true);
  experts.shared_intermediate = config.size("shared_expert_intermediate_size");
  return experts;
}

DraftHead draft_head(const Scope& head, const NormConfig& norm, const LoadLayer& load_layer) {
  return {join_side_by_side(head, {"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"}, norm),
          load_layer(head / "layers.0", false), pre_norm(head / "norm", norm)};
}

}  // namespace samebits::qwen
