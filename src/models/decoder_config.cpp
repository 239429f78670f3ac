#include "models/decoder_config.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "checkpoint/config.hpp"
#include "models/hybrid_config.hpp"
#include "ops/rowwise/norm/order.hpp"
#include "samebits/moe.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kRotaryUnit = 16;
constexpr std::int64_t kMaxLayers = 1024;
// Numbers that become f32 stay well inside its range.
constexpr double kTiny = 1e-30;
constexpr double kHuge = 1e30;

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
  const std::int64_t experts = config.size_at_most("num_experts", kMaxExperts);
  config.drop({"output_router_logits", "router_aux_loss_coef"});  // For training.
  return {
      .experts = experts,
      .experts_per_token = config.size_at_most("num_experts_per_tok", std::min(experts, kMaxExpertsPerToken)),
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

void take_qwen3_5(Config& config, DecoderConfig& decoder) {
  take_qwen3(config, decoder);
  take_hybrid_layers(config, decoder, {"full_attention"});
  config.one_of("output_gate_type", {"silu", "swish"}, "silu");
}

void take_hybrid_mixture(Config& config, DecoderConfig& decoder) {
  config.allow_only("decoder_sparse_step", 1);
  config.allow_only("mlp_only_layers", Json::array());
  const bool renormalize = config.flag("norm_topk_prob", true);
  decoder.mixture = take_qwen_mixture(config);
  decoder.mixture.renormalize = renormalize;
  decoder.mixture.shared_intermediate = config.size("shared_expert_intermediate_size");
}

void take_qwen3_5_moe(Config& config, DecoderConfig& decoder) {
  take_qwen3_5(config, decoder);
  config.allow_only("norm_topk_prob", true);
  take_hybrid_mixture(config, decoder);
}

void take_qwen4_exp(Config& config, DecoderConfig& decoder) {
  take_qwen3(config, decoder);
  take_hybrid_layers(config, decoder, {"full_attention", "qwen_sparse_attention"});
  decoder.delta_net.sigmoid_gate =
      config.one_of("output_gate_type", {"silu", "swish", "sigmoid"}, "silu") == "sigmoid";
  take_hybrid_mixture(config, decoder);
  take_indexer(config, decoder);
  take_hyper_connections(config, decoder);
  take_ngrams(config, decoder);
}

// The defaults are those of transformers.
struct Architecture {
  std::string_view model_type;
  std::string_view class_stem;
  void (*take_options)(Config&, DecoderConfig&);
  std::int64_t default_context;
  std::optional<std::int64_t> default_head_size;  // Otherwise the heads share out the hidden size.
  bool multimodal = false;
  double default_rotary_factor = 1;

  [[nodiscard]] std::string text_type() const { return fmt::format("{}_text", model_type); }
};

constexpr std::array<Architecture, 8> kArchitectures{{
    {"llama", "Llama", take_llama, 2048, {}},
    {"qwen2", "Qwen2", take_qwen2, 32768, {}},
    {"qwen3", "Qwen3", take_qwen3, 32768, 128},
    {"qwen2_moe", "Qwen2Moe", take_qwen2_moe, 32768, {}},
    {"qwen3_moe", "Qwen3Moe", take_qwen3_moe, 32768, {}},
    {"qwen3_5", "Qwen3_5", take_qwen3_5, 32768, 256, true, 0.25},
    {"qwen3_5_moe", "Qwen3_5Moe", take_qwen3_5_moe, 32768, 256, true, 0.25},
    {"qwen4_exp", "Qwen4Exp", take_qwen4_exp, 32768, 256, true},
}};

void take_class_name(Config& config, const Architecture& architecture) {
  std::vector<Json> names{Json::array({fmt::format("{}ForCausalLM", architecture.class_stem)})};
  if (architecture.multimodal)
    names.push_back(Json::array({fmt::format("{}ForConditionalGeneration", architecture.class_stem)}));
  config.one_of("architectures", names, names.front());
}

const Architecture& take_architecture(Config& config) {
  std::vector<Json> model_types;
  std::vector<const Architecture*> owners;
  for (const Architecture& architecture : kArchitectures) {
    model_types.emplace_back(architecture.model_type);
    if (architecture.multimodal) model_types.emplace_back(architecture.text_type());
    owners.resize(model_types.size(), &architecture);
  }
  const auto chosen = std::ranges::find(model_types, config.one_of("model_type", model_types));
  const Architecture& architecture = *owners.at(chosen - model_types.begin());
  take_class_name(config, architecture);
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
}

// Those of a hybrid have been taken by now.
void take_layer_types(Config& config) {
  for (const Json& kind : config.take("layer_types")) {
    if (kind == "full_attention") continue;
    config.refuse_option("layer_types", fmt::format("has {}, which is not supported", brief(kind)));
  }
}

std::int64_t take_rotary_size(Config& options, const Architecture& architecture, std::int64_t head_size) {
  if (!architecture.multimodal) {
    options.allow_only("partial_rotary_factor", 1);
    return head_size;
  }
  options.drop({"mrope_section", "mrope_interleaved"});  // Text has the same position on every axis.
  const double factor = options.positive("partial_rotary_factor", architecture.default_rotary_factor);
  const auto size = static_cast<std::int64_t>(static_cast<double>(head_size) * std::min(factor, 1.0));
  if (factor > 1 || size == 0 || size % kRotaryUnit != 0) {
    options.refuse_option("partial_rotary_factor",
                          fmt::format("= {} must choose a multiple of {} of a head's {} values", factor,
                                      kRotaryUnit, head_size));
  }
  return size;
}

// transformers 5 keeps everything in rope_parameters; before, rope_theta stood beside rope_scaling.
RopeConfig take_rope(Config& config, const Architecture& architecture, std::int64_t head_size) {
  Config options = config.section(config.has("rope_parameters") ? "rope_parameters" : "rope_scaling");
  Config old_options = config.section("rope_scaling");
  for (const std::string& key : old_options.keys()) options.adopt(key, old_options, key);
  options.adopt("rope_type", options, "type");
  options.adopt("rope_theta", config, "rope_theta");
  options.adopt("partial_rotary_factor", config, "partial_rotary_factor");

  RopeConfig rope{.positions = config.size("max_position_embeddings", architecture.default_context),
                  .rotary_size = take_rotary_size(options, architecture, head_size),
                  .theta = options.positive_within("rope_theta", 1, kHuge, 10000)};
  if (options.one_of("rope_type", {"default", "llama3"}, "default") == "llama3") {
    const double factor = options.positive_within("factor", 1, kHuge);
    const double low = options.positive_within("low_freq_factor", kTiny, kHuge);
    rope.llama3 = {.factor = factor,
                   .low_frequency_factor = low,
                   .high_frequency_factor = options.positive_within("high_freq_factor", low, kHuge),
                   .original_positions = options.size("original_max_position_embeddings")};
  }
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

DecoderConfig take_text_model(Config& config, const Architecture& architecture) {
  DecoderConfig decoder{
      .architecture = std::string(architecture.model_type),
      .layers = config.size_at_most("num_hidden_layers", kMaxLayers),
      .vocabulary = config.size("vocab_size"),
      .hidden = config.size_at_most("hidden_size", kMaxNormWidth),
      .norm_epsilon = static_cast<float>(config.positive_within("rms_norm_eps", kTiny, kHuge, 1e-6)),
      .multimodal = architecture.multimodal,
      .tied_head = config.flag("tie_word_embeddings", false)};
  take_heads(config, architecture, decoder);
  decoder.rope = take_rope(config, architecture, decoder.head_size);
  architecture.take_options(config, decoder);
  take_layer_types(config);
  if (decoder.sparse_layers() < decoder.layers || config.has("intermediate_size"))
    decoder.intermediate = config.size("intermediate_size");
  config.one_of("hidden_act", {"silu", "swish"}, "silu");
  return decoder;
}

DecoderConfig take_wrapped_text_model(Config& wrapper, const Architecture& architecture) {
  Config text = wrapper.section("text_config");
  text.one_of("model_type", {architecture.text_type(), architecture.model_type}, architecture.text_type());
  take_class_name(text, architecture);
  wrapper.adopt("quantization_config", text, "quantization_config");
  DecoderConfig decoder = take_text_model(text, architecture);
  drop_options_without_effect(text);
  text.refuse_untaken();
  // The head belongs to the wrapper.
  decoder.tied_head = wrapper.flag("tie_word_embeddings", decoder.tied_head);
  wrapper.allow_only("hidden_size", decoder.hidden);  // Trainers copy it here.
  return decoder;
}

}  // namespace

DecoderConfig read_decoder_config(const std::filesystem::path& folder) {
  Config config(folder / "config.json");
  const Architecture& architecture = take_architecture(config);
  DecoderConfig decoder = architecture.multimodal && config.has("text_config")
                              ? take_wrapped_text_model(config, architecture)
                              : take_text_model(config, architecture);
  decoder.quantization = take_quantization(config);
  if (architecture.multimodal) config.drop({"vision_config", "language_model_only", "mtp*"});
  drop_options_without_effect(config);
  config.refuse_untaken();
  return decoder;
}

}  // namespace samebits
