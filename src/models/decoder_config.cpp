#include "models/decoder_config.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "checkpoint/config.hpp"
#include "samebits/moe.hpp"

namespace samebits {
namespace {

void take_llama(Config& config, DecoderConfig& decoder) {
  decoder.qkv_bias = decoder.attention_out_bias = config.flag("attention_bias", false);
  decoder.mlp_bias = config.flag("mlp_bias", false);
}

void take_qwen_window(Config& config) {
  config.allow_only("use_sliding_window", false);
  config.drop({"sliding_window", "max_window_layers"});
}

void take_qwen2(Config& config, DecoderConfig& decoder) {
  take_qwen_window(config);
  decoder.qkv_bias = true;
}

void take_qwen3(Config& config, DecoderConfig& decoder) {
  take_qwen_window(config);
  decoder.qkv_bias = decoder.attention_out_bias = config.flag("attention_bias", false);
  decoder.qk_norm = true;
}

std::int64_t take_at_most(Config& config, const std::string& key, std::int64_t limit) {
  const std::int64_t value = config.size(key);
  if (value > limit) config.refuse_option(key, fmt::format("must be at most {}, not {}", limit, value));
  return value;
}

// As in transformers, a listed layer that the model lacks has no effect.
std::set<std::int64_t> take_layer_list(Config& config, const std::string& key) {
  const Json list = config.take(key);
  if (list.is_null()) return {};
  const auto is_layer = [](const Json& value) { return value.is_number_unsigned(); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_layer)) {
    config.refuse_option(key, "must be a list of layer numbers, not " + brief(list));
  }
  return list.get<std::set<std::int64_t>>();
}

MixtureConfig take_qwen_mixture(Config& config) {
  config.adopt("num_experts", config, "num_local_experts");
  const std::int64_t experts = take_at_most(config, "num_experts", kMaxExperts);
  config.drop({"output_router_logits", "router_aux_loss_coef"});  // For training.
  return {.experts = experts,
          .experts_per_token =
              take_at_most(config, "num_experts_per_tok", std::min(experts, kMaxExpertsPerToken)),
          .intermediate = config.size("moe_intermediate_size"),
          .renormalize = config.flag("norm_topk_prob", false),
          .sparse_step = config.size("decoder_sparse_step", 1),
          .dense_layers = take_layer_list(config, "mlp_only_layers")};
}

void take_qwen2_moe(Config& config, DecoderConfig& decoder) {
  take_qwen_window(config);
  decoder.qkv_bias = config.flag("qkv_bias", true);
  decoder.mixture = take_qwen_mixture(config);
  decoder.mixture.shared_intermediate = config.size("shared_expert_intermediate_size");
}

void take_qwen3_moe(Config& config, DecoderConfig& decoder) {
  take_qwen3(config, decoder);
  decoder.mixture = take_qwen_mixture(config);
  // Some configs spell out what the architecture fixes.
  config.allow_only("shared_expert_intermediate_size", 0);
  config.allow_only("use_qk_norm", true);
}

// The defaults are those of transformers.
struct Architecture {
  const char* model_type;
  const char* class_name;
  void (*take_options)(Config&, DecoderConfig&);
  std::int64_t default_context;
  std::optional<std::int64_t> default_head_size;  // Otherwise the heads share out the hidden size.
};

constexpr std::array<Architecture, 5> kArchitectures{{
    {"llama", "LlamaForCausalLM", take_llama, 2048, {}},
    {"qwen2", "Qwen2ForCausalLM", take_qwen2, 32768, {}},
    {"qwen3", "Qwen3ForCausalLM", take_qwen3, 32768, 128},
    {"qwen2_moe", "Qwen2MoeForCausalLM", take_qwen2_moe, 32768, {}},
    {"qwen3_moe", "Qwen3MoeForCausalLM", take_qwen3_moe, 32768, {}},
}};

const Architecture& take_architecture(Config& config) {
  std::vector<Json> model_types(kArchitectures.size());
  std::ranges::transform(kArchitectures, model_types.begin(), &Architecture::model_type);
  const auto chosen = std::ranges::find(model_types, config.one_of("model_type", model_types));
  const Architecture& architecture = kArchitectures.at(chosen - model_types.begin());
  config.allow_only("architectures", Json::array({architecture.class_name}));
  return architecture;
}

void take_heads(Config& config, const Architecture& architecture, DecoderConfig& decoder) {
  decoder.heads = config.size("num_attention_heads");
  decoder.kv_heads = config.size("num_key_value_heads", decoder.heads);
  if (decoder.heads % decoder.kv_heads != 0) {
    config.refuse_option("num_key_value_heads",
                         fmt::format("= {} does not divide the {} heads", decoder.kv_heads, decoder.heads));
  }
  const std::int64_t implied = architecture.default_head_size.value_or(decoder.hidden / decoder.heads);
  decoder.head_size = config.one_of("head_dim", {64, 128, 256}, implied).get<std::int64_t>();
  for (const Json& kind : config.take("layer_types")) {
    if (kind == "full_attention") continue;
    config.refuse_option("layer_types", fmt::format("has {}, which is not supported", brief(kind)));
  }
}

// transformers 5 keeps everything in rope_parameters; before, rope_theta stood beside rope_scaling.
RopeConfig take_rope(Config& config) {
  Config options = config.section(config.has("rope_parameters") ? "rope_parameters" : "rope_scaling");
  Config old_options = config.section("rope_scaling");
  for (const std::string& key : old_options.keys()) options.adopt(key, old_options, key);
  options.adopt("rope_type", options, "type");
  options.adopt("rope_theta", config, "rope_theta");

  RopeConfig rope{.theta = options.positive("rope_theta", 10000)};
  if (options.one_of("rope_type", {"default", "llama3"}, "default") == "llama3") {
    rope.llama3 = {.factor = options.positive("factor"),
                   .low_frequency_factor = options.positive("low_freq_factor"),
                   .high_frequency_factor = options.positive("high_freq_factor"),
                   .original_positions = options.size("original_max_position_embeddings")};
  }
  options.allow_only("partial_rotary_factor", 1);
  config.allow_only("partial_rotary_factor", 1);
  options.refuse_untaken();
  return rope;
}

void drop_options_without_effect(Config& config) {
  // Notes that tools leave. The stored tensors, not the config, give the dtype.
  config.drop(
      {"_*", "*_version", "*dtype", "is_llama_config", "transformers.js_config", "unsloth*", "model_name"});
  // Training.
  config.drop({"*_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing"});
  // The tokenizer, and how transformers generates.
  config.drop({"*_token_id", "tokenizer_class", "use_cache", "return_dict", "attn_implementation",
               "max_length", "do_sample", "temperature", "top_k", "top_p"});
}

}  // namespace

DecoderConfig read_decoder_config(const std::filesystem::path& folder) {
  Config config(folder / "config.json");
  const Architecture& architecture = take_architecture(config);
  DecoderConfig decoder{.architecture = architecture.model_type,
                        .layers = config.size("num_hidden_layers"),
                        .vocabulary = config.size("vocab_size"),
                        .hidden = config.size("hidden_size"),
                        .intermediate = config.size("intermediate_size"),
                        .norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6)),
                        .rope = take_rope(config),
                        .quantization = take_quantization(config),
                        .tied_head = config.flag("tie_word_embeddings", false)};
  architecture.take_options(config, decoder);
  take_heads(config, architecture, decoder);
  decoder.rope.positions = config.size("max_position_embeddings", architecture.default_context);
  decoder.rope.rotary_size = decoder.head_size;
  config.one_of("hidden_act", {"silu", "swish"}, "silu");
  drop_options_without_effect(config);
  config.refuse_untaken();
  return decoder;
}

}  // namespace samebits
