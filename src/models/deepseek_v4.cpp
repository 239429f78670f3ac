// DeepSeek-V4: compressed attention, mHC, and experts that the first layers choose by the token alone.
#include "layers/compressed_attention.hpp"
#include "layers/experts.hpp"
#include "layers/hyper_connection.hpp"
#include "layers/manifold_connection.hpp"
#include "layers/mlp.hpp"
#include "models/architecture.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config);
  const auto self_attention = CompressedAttentionConfig::take(config, sizes, norm);
  auto feed_forward = ExpertsConfig::take_biased(
      config, {.scale = 1.5F, .scoring = Scoring::sqrt_softplus, .bias = "gate.bias"});
  feed_forward.activation = take_limited_swiglu(config);
  feed_forward.names = {"w1", "w3", "w2"};
  const std::int64_t hash_layers = config.count("num_hash_layers", 3);
  const ManifoldConfig mixing = ManifoldConfig::take(config, sizes, norm);
  config.drop({"num_nextn_predict_layers", "dspark_*"});  // The tensors say whether there is a draft head.

  const auto load_layer = [=](const Scope& at, std::int64_t ratio, bool hashes) {
    ExpertsConfig own = feed_forward;
    own.hashes = hashes;
    Layer layer;
    layer.add({manifold_connection(at, "hc_attn", "attn_norm", mixing),
               compressed_attention(at / "attn", self_attention, ratio)});
    layer.add({manifold_connection(at, "hc_ffn", "ffn_norm", mixing), experts(at / "ffn", own)});
    return layer;
  };
  const auto merge = [=](const Scope& at) { return last_manifold_connection(at, "hc_head", mixing); };

  Blueprint blueprint{.sizes = sizes,
                      .embed = embed_into_streams,
                      .before_head = merge,
                      .names = {.embeddings = "embed", .head = "head", .first_draft_head = "0."}};
  blueprint.layer = [=](const Scope& at, std::int64_t index) {
    return load_layer(at, self_attention.ratios[index], index < hash_layers);
  };
  blueprint.draft_head = [=](const Scope& head) {
    return DraftHead{
        join_into_streams(head, {"enorm", "hnorm", "e_proj", "h_proj", /*shares_state_norm=*/true}, norm),
        load_layer(head, 0, false), merge(head)};
  };
  return blueprint;
}

}  // namespace

Architecture deepseek_v4() { return {.class_stem = "DeepseekV4", .default_context = 1048576, .read = read}; }

}  // namespace samebits::architectures
