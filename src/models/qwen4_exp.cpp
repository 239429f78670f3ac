// Qwen3.8: Qwen3.5 with experts, sparse attention, hyper-connections and an n-gram embedding.
#include "layers/delta_net.hpp"
#include "layers/hyper_connection.hpp"
#include "layers/ngram_embedding.hpp"
#include "models/architecture.hpp"
#include "models/shared/qwen.hpp"

namespace samebits::architectures {
namespace {

Blueprint read(Config& config, ModelSizes sizes) {
  const NormConfig norm = NormConfig::take(config, /*adds_one=*/true);
  // Checkpoints and releases of transformers name the sparse layers differently.
  const auto delta_layers = qwen::take_delta_layers(
      config, sizes, {"full_attention", "qwen_sparse_attention", "indexed_attention"});
  AttentionConfig self_attention = qwen::take_gated_attention(config, sizes, norm, 1);
  self_attention.indexer = IndexerConfig::take(config, self_attention.rope.rotary_size, norm.epsilon);
  DeltaNetConfig linear_attention = DeltaNetConfig::take(config, norm.epsilon);
  const bool is_sigmoid =
      config.one_of("output_gate_type", {"silu", "swish", "sigmoid"}, "silu") == "sigmoid";
  linear_attention.gate = is_sigmoid ? NormGate::sigmoid : NormGate::silu;
  config.means("output_gate_type", is_sigmoid ? "sigmoid" : "silu");
  const ExpertsConfig feed_forward = qwen::take_hybrid_experts(config);
  const HyperConnectionConfig mixing = HyperConnectionConfig::take(config, sizes, norm.epsilon);
  const NgramConfig ngrams = NgramConfig::take(config, sizes, norm.epsilon);

  const auto add_sublayers = [=](Layer layer, const Scope& at, bool has_delta_net) {
    layer.add({hyper_connection(at / "attn_hyper_connection", mixing),
               has_delta_net ? delta_net(at / "linear_attn", linear_attention)
                             : grouped_attention(at / "self_attn", self_attention)});
    layer.add({hyper_connection(at / "mlp_hyper_connection", mixing), experts(at / "mlp", feed_forward)});
    return layer;
  };
  const auto mixer = [=](const Scope& at) {
    return last_hyper_connection(at / "hyper_connection_mixer", mixing);
  };

  Blueprint blueprint{.sizes = sizes, .embed = embed_into_streams, .before_head = mixer};
  blueprint.layer = [=](const Scope& at, std::int64_t index) {
    Layer layer;
    if (ngrams.layers.contains(index)) layer.add(ngram_embedding(at / "ple", ngrams));
    return add_sublayers(std::move(layer), at, delta_layers.contains(index));
  };
  blueprint.draft_head = [=](const Scope& head) {
    const JoinNames names{"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc_embedding", "fc_hidden"};
    return DraftHead{join_into_streams(head, names, norm), add_sublayers({}, head / "layers.0", false),
                     mixer(head)};
  };
  return blueprint;
}

}  // namespace

Architecture qwen4_exp() {
  return {.class_stem = "Qwen4Exp", .default_context = 32768, .multimodal = true, .read = read};
}

}  // namespace samebits::architectures
