#include "models/shared/mimo.hpp"

#include "layers/experts.hpp"
#include "layers/mlp.hpp"
#include "layers/rope.hpp"
#include "layers/window_attention.hpp"
#include "models/shared/layer_lists.hpp"

namespace samebits::mimo {
namespace {

// The experts of late layers reach 84,000. With this, nothing under 370,000 overflows f16.
constexpr int kHeadroom = 6;

// transformers repeats such a list in words, with `marked` for each 1.
struct SavedList {
  const char* key;
  const char* marked;
  const char* other;
};

std::set<std::int64_t> take_marked_layers(Config& config, const ModelSizes& sizes, const std::string& key,
                                          const SavedList& list) {
  const auto layers = take_layers_of_kind(config, sizes, key, 1, {0});
  const auto saved = take_layers_of_kind(config, sizes, list.key, list.marked, {list.other});
  if (!layers) config.refuse_option(key, "is missing");
  if (saved && saved != layers) config.refuse_option(key, fmt::format("contradicts \"{}\"", list.key));
  config.means(key, *layers);
  return *layers;
}

// transformers has a section for each kind of layer.
void adopt_rope_parameters(Config& config) {
  const auto adopt = [&](Config options, const char* theta) {
    for (const char* key : {"rope_type", "type"}) options.allow_only(key, "default");
    config.adopt(theta, options, "rope_theta");
    config.adopt("partial_rotary_factor", options, "partial_rotary_factor");
    options.refuse_untaken();
  };
  Config all = config.section("rope_parameters");
  adopt(all.section("full_attention"), "rope_theta");
  adopt(all.section("sliding_attention"), "swa_rope_theta");
  adopt(all, "rope_theta");
}

// Those of the options that start with `prefix`, over the ones in `attention`.
WindowAttentionConfig take_heads(Config& config, const std::string& prefix, WindowAttentionConfig attention) {
  config.allow_only(prefix + "head_dim", WindowAttentionConfig::kKeySize);
  config.allow_only(prefix + "v_head_dim", WindowAttentionConfig::kValueSize);
  const std::string key = prefix + "num_key_value_heads";
  attention.heads = config.size_at_most(prefix + "num_attention_heads", 4096, attention.heads);
  attention.kv_heads = config.size(key, attention.kv_heads);
  if (attention.heads % attention.kv_heads != 0)
    config.refuse_option(
        key, fmt::format("= {} does not divide the {} heads", attention.kv_heads, attention.heads));
  return attention;
}

WindowAttentionConfig take_full_attention(Config& config, ModelSizes& sizes) {
  config.allow_only("attention_bias", false);
  WindowAttentionConfig full = take_heads(config, "", {.heads = 64, .kv_heads = 4});
  full.rope = take_rope(config, sizes, WindowAttentionConfig::kKeySize, 0.334).table;
  if (full.rope.rotary_size != 64)
    config.refuse_option("partial_rotary_factor",
                         fmt::format("must rotate 64 values, not {}", full.rope.rotary_size));
  if (full.rope.yarn || full.rope.llama3)
    config.refuse_option("rope_scaling", "is not supported for this model");
  full.has_sinks = config.flag("add_full_attention_sink_bias", false);
  full.value_scale = static_cast<float>(config.positive_within("attention_value_scale", 1e-30, 1e30, 1));
  config.one_of("attention_projection_layout", {"split", "fused_qkv"}, "split");  // The tensors tell.
  full.shards = full.kv_heads;
  return full;
}

WindowAttentionConfig take_window_attention(Config& config, const WindowAttentionConfig& full) {
  WindowAttentionConfig sliding = take_heads(config, "swa_", full);
  if (sliding.kv_heads % sliding.shards != 0)
    config.refuse_option("swa_num_key_value_heads",
                         fmt::format("must be a multiple of num_key_value_heads, {}", sliding.shards));
  config.adopt("sliding_window", config, "sliding_window_size");
  config.drop({"attention_chunk_size"});
  sliding.window = config.size_at_most("sliding_window", 4096, 128);
  sliding.rope.theta = config.positive_within("swa_rope_theta", 1, 1e30, 10000);
  sliding.has_sinks = config.flag("add_swa_attention_sink_bias", false);
  return sliding;
}

}  // namespace

Blueprint read(Config& config, ModelSizes sizes) {
  config.adopt("rms_norm_eps", config, "layernorm_epsilon");
  const NormConfig norm = NormConfig::take(config, /*adds_one=*/false, 1e-5);
  const std::set<std::int64_t> window_layers = take_marked_layers(
      config, sizes, "hybrid_layer_pattern", {"layer_types", "sliding_attention", "full_attention"});
  const std::set<std::int64_t> sparse_layers =
      take_marked_layers(config, sizes, "moe_layer_freq", {"mlp_layer_types", "sparse", "dense"});
  adopt_rope_parameters(config);
  const WindowAttentionConfig full = take_full_attention(config, sizes);
  const WindowAttentionConfig sliding = take_window_attention(config, full);
  const MlpConfig dense = MlpConfig::take(config);
  ExpertsConfig sparse = ExpertsConfig::take_biased(config, {}, /*default_shared=*/0);
  sparse.headroom = kHeadroom;
  config.drop({"num_nextn_predict_layers", "vision_*", "audio_*", "processor_config"});

  Blueprint blueprint{.sizes = sizes,
                      .names = {.draft_heads = "model.mtp.",
                                .first_draft_head = "layers.0.",
                                .unused = {"visual.", "audio_encoder.", "speech_embeddings."}}};
  blueprint.layer = [=](const Scope& at, std::int64_t index) {
    Layer layer;
    layer.add({pre_norm(at / "input_layernorm", norm),
               window_attention(at / "self_attn", window_layers.contains(index) ? sliding : full)});
    layer.add({pre_norm(at / "post_attention_layernorm", norm),
               sparse_layers.contains(index) ? experts(at / "mlp", sparse) : mlp(at / "mlp", dense)});
    return layer;
  };
  blueprint.before_head = [=](const Scope& model) { return pre_norm(model / "norm", norm); };
  blueprint.draft_head = [=](const Scope& at) {
    DraftHead head{join_side_by_side(at, {"enorm", "hnorm", "eh_proj"}, norm),
                   {},
                   pre_norm(at / "final_layernorm", norm)};
    head.layer.add({pre_norm(at / "input_layernorm", norm), window_attention(at / "self_attn", sliding)});
    head.layer.add({pre_norm(at / "pre_mlp_layernorm", norm), mlp(at / "mlp", dense)});
    return head;
  };
  return blueprint;
}

}  // namespace samebits::mimo
