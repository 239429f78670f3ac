#include "models/architecture.hpp"

#include <fmt/core.h>

#include <map>
#include <utility>
#include <vector>

#include "core/float_environment.hpp"
#include "ops/rowwise/norm/order.hpp"

namespace samebits {

// The build defines SAMEBITS_ARCHITECTURES as X(llama) X(mistral) and so on.
namespace architectures {
#define X(name) Architecture name();
SAMEBITS_ARCHITECTURES
#undef X
}  // namespace architectures

namespace {

constexpr std::int64_t kMaxLayers = 1024;

// The text model inside a multimodal one has a model_type of its own.
std::string text_type(const std::string& model_type) { return model_type + "_text"; }

std::pair<std::string, Architecture> take_architecture(Config& config) {
#define X(name) {#name, architectures::name()},
  const std::map<std::string, Architecture> all{SAMEBITS_ARCHITECTURES};
#undef X
  std::vector<Json> model_types;
  std::map<Json, std::string> owners;
  for (const auto& [name, architecture] : all) {
    owners[model_types.emplace_back(name)] = name;
    if (architecture.multimodal) owners[model_types.emplace_back(text_type(name))] = name;
  }
  return *all.find(owners.at(config.one_of("model_type", model_types)));
}

void take_class_name(Config& config, const Architecture& architecture) {
  std::vector<Json> names;
  const auto allow = [&](std::string_view before, std::string_view after) {
    names.push_back(Json::array({fmt::format("{}{}{}", before, architecture.class_stem, after)}));
  };
  allow("", "ForCausalLM");
  allow("FSDP", "ForCausalLM");  // PyTorch's fully_shard renames the class.
  allow("", "Model");
  if (architecture.multimodal) {
    allow("", "ForConditionalGeneration");
    allow("FSDP", "ForConditionalGeneration");
    allow("", "TextModel");
  }
  config.one_of("architectures", names, names.front());
}

void drop_options_without_effect(Config& config) {
  // Notes that tools leave. The stored tensors, not the config, give the dtype. A checkpoint's own code never
  // runs.
  config.drop({"_*", "*_version", "*dtype", "is_llama_config", "transformers.js_config", "unsloth*",
               "model_name", "name_or_path", "auto_map"});
  // Training, and other heads than the language model's.
  config.drop({"*_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing", "id2label",
               "label2id", "num_labels", "problem_type", "finetuning_task", "task_specific_params",
               "loss_type"});
  // The tokenizer, and how transformers runs a model.
  config.drop({"*_token_id", "tokenizer_class", "use_cache", "return_dict*", "*_implementation",
               "output_attentions", "output_hidden_states", "chunk_size_feed_forward", "torchscript",
               "use_bfloat16", "is_decoder"});
  // Old configs hold settings for generation, which transformers also passes over.
  config.drop({"max_length",
               "min_length",
               "do_sample",
               "early_stopping",
               "num_beam*",
               "temperature",
               "top_k",
               "top_p",
               "typical_p",
               "*_cutoff",
               "*repetition_penalty",
               "*length_penalty",
               "diversity_penalty",
               "*no_repeat_ngram_size",
               "bad_words_ids",
               "*suppress_tokens",
               "num_return_sequences",
               "output_scores",
               "remove_invalid_values",
               "num_assistant_tokens*",
               "assistant_confidence_threshold",
               "*_lookbehind"});
}

void take_text_model(Config& config, const Architecture& architecture, ModelConfig& model) {
  const ModelSizes sizes{
      .layers = config.size_at_most("num_hidden_layers", kMaxLayers),
      .vocabulary = config.size("vocab_size"),
      .hidden = config.size_at_most("hidden_size", kMaxNormWidth),
      .context_limit = config.size("max_position_embeddings", architecture.default_context)};
  model.tied_head = config.flag("tie_word_embeddings", false);
  model.blueprint = architecture.read(config, sizes);
  config.one_of("hidden_act", {"silu", "swish"}, "silu");
  // An architecture with several kinds of layer has taken this by now.
  for (const Json& kind : config.take("layer_types")) {
    if (kind != "full_attention")
      config.refuse_option("layer_types", fmt::format("has {}, which is not supported", brief(kind)));
  }
}

void take_wrapped_text_model(Config& wrapper, const Architecture& architecture, ModelConfig& model) {
  Config text = wrapper.section("text_config");
  text.one_of("model_type", {text_type(model.architecture), model.architecture}, model.architecture);
  take_class_name(text, architecture);
  wrapper.adopt("quantization_config", text, "quantization_config");
  take_text_model(text, architecture, model);
  drop_options_without_effect(text);
  text.refuse_untaken();
  model.tied_head = wrapper.flag("tie_word_embeddings", model.tied_head);  // The head belongs to the wrapper.
  wrapper.allow_only("hidden_size", model.blueprint.sizes.hidden);         // Trainers copy it here.
}

}  // namespace

ModelConfig read_model_config(Json options) {
  const IeeeDefaults ieee;  // Some options are rounded to f32.
  Config config(std::move(options));
  const auto [name, architecture] = take_architecture(config);
  config.means("model_type", name);
  take_class_name(config, architecture);
  ModelConfig model{.architecture = name, .multimodal = architecture.multimodal};
  if (architecture.multimodal && config.has("text_config")) {
    take_wrapped_text_model(config, architecture, model);
  } else {
    take_text_model(config, architecture, model);
  }
  model.scheme = take_scheme(config);
  if (architecture.multimodal) config.drop({"vision_config", "language_model_only", "mtp*"});
  drop_options_without_effect(config);
  config.refuse_untaken();
  model.meaning = config.meaning();
  return model;
}

ModelConfig read_model_config_in(const std::filesystem::path& folder) {
  return read_model_config(read_json_object(folder / "config.json"));
}

}  // namespace samebits
