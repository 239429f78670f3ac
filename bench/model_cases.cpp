#include "bench/model_cases.hpp"

#include <fmt/core.h>

#include <array>
#include <memory>
#include <utility>

namespace samebits::bench {
namespace {

ModelShape qwen3_8b() {
  return {.architecture = "qwen3",
          .layers = 36,
          .vocabulary = 151936,
          .hidden = 4096,
          .intermediate = 12288,
          .heads = 32,
          .kv_heads = 8,
          .head_size = 128,
          .rope = {.positions = 40960, .rotary_size = 128, .theta = 1e6}};
}

ModelShape qwen3_30b_a3b() {
  ModelShape config = qwen3_8b();
  config.architecture = "qwen3_moe";
  config.layers = 48;
  config.hidden = 2048;
  config.kv_heads = 4;
  config.mixture = {.experts = 128, .experts_per_token = 8, .intermediate = 768};
  return config;
}

// Every fourth layer has attention.
ModelShape hybrid(std::int64_t layers) {
  ModelShape config{.layers = layers,
                    .vocabulary = 248320,
                    .kv_heads = 2,
                    .head_size = 256,
                    .rope = {.positions = 262144, .rotary_size = 64, .theta = 1e7},
                    .delta_net = {.key_heads = 16}};
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    if (layer % 4 != 3) config.delta_net.layers.insert(layer);
  }
  return config;
}

ModelShape qwen3_5_35b_a3b() {
  ModelShape config = hybrid(40);
  config.architecture = "qwen3_5_moe";
  config.hidden = 2048;
  config.heads = 16;
  config.delta_net.value_heads = 32;
  config.mixture = {.experts = 256, .experts_per_token = 8, .intermediate = 512, .shared_intermediate = 512};
  return config;
}

RandomModel with_exl3_experts(const std::string& name, ModelShape config) {
  config.options["hybrid_tr3_tail"]["format"] = "exl3-trellis";
  config.options["quantization_config"] = {{"quant_method", "fp8"}, {"weight_block_size", {128, 128}}};
  return {fmt::format("{}_{}_layers_exl3_experts", name, config.layers), config, WeightFormat::exl3_and_fp8};
}

RandomModel glm_5(std::int64_t layers) {
  RandomModel model = with_exl3_experts(
      "glm_5",
      {.architecture = "glm_moe_dsa",
       .layers = layers,
       .vocabulary = 154880,
       .hidden = 6144,
       .intermediate = 12288,
       .heads = 64,
       .head_size = 256,
       .rope = {.positions = 202752, .theta = 1e6},
       .mixture = {.experts = 256, .experts_per_token = 8, .intermediate = 2048, .dense_layers = {0, 1, 2}},
       .latent = {.query_rank = 2048, .plain_size = 192, .index_heads = 32}});
  model.name += "_nvfp4";
  model.cache = CacheFormat::nvfp4;
  return model;
}

RandomModel mimo_flash(std::int64_t layers) {
  ModelShape config{
      .architecture = "mimo_v2_flash",
      .layers = layers,
      .vocabulary = 152576,
      .hidden = 4096,
      .intermediate = 16384,
      .heads = 64,
      .kv_heads = 4,
      .head_size = 192,
      .rope = {.positions = 262144, .theta = 5e6},
      .mixture = {.experts = 256, .experts_per_token = 8, .intermediate = 2048, .dense_layers = {0}},
      .options = {{"add_swa_attention_sink_bias", true}}};
  for (std::int64_t layer = 0; layer < layers; ++layer)
    config.kinds.push_back(layer == 0 || layer % 6 == 5 ? 0 : 1);
  return with_exl3_experts("mimo_v2_flash", config);
}

RandomModel glm_flash(std::int64_t layers) {
  ModelShape config = glm_5(layers).config;
  config.architecture = "glm5_next";
  config.hidden = 4096;
  config.rope.positions = 1048576;
  config.mixture.experts = 288;
  config.latent = {.query_rank = 1536, .plain_size = 256, .index_heads = 32};
  config.options["index_kpool"] = 4;
  for (std::int64_t layer = 0; layer < layers; ++layer) config.kinds.push_back(layer % 4 == 3 ? 0 : 1);
  return with_exl3_experts("glm_5_3_flash", config);
}

RandomModel deepseek_flash(std::int64_t layers) {
  ModelShape config{.architecture = "deepseek_v4",
                    .layers = layers,
                    .vocabulary = 129280,
                    .hidden = 4096,
                    .heads = 64,
                    .kv_heads = 1,
                    .head_size = 512,
                    .rope = {.positions = 1048576, .theta = 1e4},
                    .mixture = {.experts = 256, .experts_per_token = 6, .intermediate = 2048},
                    .kinds = {0, 0},
                    .options = {{"q_lora_rank", 1024},
                                {"o_groups", 8},
                                {"o_lora_rank", 1024},
                                {"index_n_heads", 64},
                                {"num_hash_layers", 3}}};
  for (std::int64_t layer = 2; layer < layers; ++layer) config.kinds.push_back(layer % 2 == 0 ? 4 : 128);
  return with_exl3_experts("deepseek_v4_flash", config);
}

void add_flash(std::vector<Case>& cases, const RandomModel& model, const std::array<double, 4>& limits_us) {
  using enum ModelCase::Phase;
  cases.push_back(case_of({model, decode, 1, 8192, limits_us[0]}));
  cases.push_back(case_of({model, decode, 1, 131072, limits_us[1]}));
  cases.push_back(case_of({model, decode, 32, 1024, limits_us[2]}));
  cases.push_back(case_of({model, prefill, 1, 8192, limits_us[3]}));
}

const char* family_of(const ModelCase& which) {
  const ModelShape& config = which.model.config;
  if (!config.kinds.empty())
    return which.phase == ModelCase::Phase::decode ? "model_flash" : "model_flash_prefill";
  if (config.is_latent())
    return which.phase == ModelCase::Phase::decode ? "model_latent" : "model_latent_prefill";
  if (!config.is_hybrid()) return config.mixture.experts > 0 ? "model_moe" : "model_dense";
  return which.phase == ModelCase::Phase::decode ? "model_hybrid" : "model_hybrid_prefill";
}

}  // namespace

ModelShape flash_next(std::int64_t layers) {
  ModelShape config = hybrid(layers);
  config.architecture = "qwen4_exp";
  config.hidden = 2560;
  config.heads = 24;
  config.delta_net.value_heads = 48;
  config.mixture = {.experts = 512, .experts_per_token = 10, .intermediate = 640, .shared_intermediate = 640};
  config.indexer_blocks = 512;
  config.hyper_rank = 320;
  config.ngrams = {.layers = {1}, .width = 2560};
  return config;
}

RandomModel glm_5_cut() {
  RandomModel model = glm_5(8);
  model.format = WeightFormat::mixed_and_fp8;
  return model;
}

Case case_of(const ModelCase& which) {
  const std::string shape = which.phase == ModelCase::Phase::decode
                                ? fmt::format("decode_b{}_ctx{}", which.streams, which.context)
                                : fmt::format("prefill_{}", which.context);
  return {.family = family_of(which),
          .name = fmt::format("model/{}_{}", which.model.name, shape),
          .benchmarked = true,
          .swept = false,
          .model = std::make_shared<const ModelCase>(which)};
}

std::vector<Case> model_cases() {
  using enum ModelCase::Phase;
  using enum WeightFormat;
  std::vector<Case> cases;
  const auto add = [&](RandomModel model, const std::array<double, 3>& limits_us) {
    if (model.format == exl3) model.config.announce_exl3();
    cases.push_back(case_of({model, decode, 1, 1024, limits_us[0]}));
    cases.push_back(case_of({model, decode, 32, 1024, limits_us[1]}));
    cases.push_back(case_of({model, prefill, 1, 4096, limits_us[2]}));
  };
  // docs/performance.md says what the limits count.
  add({"qwen3_8b_fp8", qwen3_8b(), fp8}, {2655.86, 4146.57, 41740.08});
  add({"qwen3_8b_exl3_b4", qwen3_8b(), exl3}, {1532.12, 3022.83, 77295.41});
  add({"qwen3_30b_a3b_fp8", qwen3_30b_a3b(), fp8}, {1099.34, 9580.53, 22220.25});
  add({"qwen3_30b_a3b_exl3_b4", qwen3_30b_a3b(), exl3}, {631.2, 6146.24, 36194.16});

  const RandomModel small{"qwen3_5_35b_a3b_fp8", qwen3_5_35b_a3b(), fp8};
  cases.push_back(case_of({small, decode, 1, 8192, 1195.47}));
  cases.push_back(case_of({small, prefill, 1, 4096, 14210.79}));
  RandomModel large{"qwen3_8_flash_next_exl3_b3_experts", flash_next(), exl3_experts};
  large.config.announce_exl3();
  cases.push_back(case_of({large, decode, 1, 8192, 3282.71}));
  cases.push_back(case_of({large, prefill, 1, 32768, 517897.41}));
  cases.push_back(case_of({large, decode, 1, 262144, 3344.82}));

  cases.push_back(case_of({glm_5_cut(), decode, 1, 8192, 1550}));
  cases.push_back(case_of({glm_5_cut(), decode, 1, 131072, 1630}));
  cases.push_back(case_of({glm_5_cut(), decode, 32, 8192, 5870}));
  cases.push_back(case_of({glm_5_cut(), prefill, 1, 65536, 803000, 3072}));
  add_flash(cases, mimo_flash(8), {972, 1173, 4319, 45202});
  add_flash(cases, glm_flash(8), {1344, 1349, 4313, 51784});
  add_flash(cases, deepseek_flash(8), {865, 874, 4014, 40848});
  return cases;
}

std::vector<Case> large_model_cases() {
  std::vector<Case> cases;
  add_flash(cases, mimo_flash(48), {3632, 4534, 26004, 276796});
  add_flash(cases, glm_flash(45), {5493, 5521, 29010, 330711});
  add_flash(cases, deepseek_flash(43), {3235, 3294, 20175, 225316});
  cases.push_back(case_of({glm_5(78), ModelCase::Phase::decode, 1, 8192, 8915}));
  cases.push_back(case_of({glm_5(78), ModelCase::Phase::decode, 32, 1024, 61915}));
  return cases;
}

Case on_ranks(Case which, int ranks, bool is_alone) {
  ModelCase divided = *which.model;
  divided.limit_us /= ranks;
  which.model = std::make_shared<const ModelCase>(divided);
  which.family += "_ranks";
  which.name += fmt::format("_{}{}", is_alone ? "alone_of" : "ranks", ranks);
  return which;
}

}  // namespace samebits::bench
