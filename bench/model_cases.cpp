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

const char* family_of(const ModelCase& which) {
  const ModelShape& config = which.model.config;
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
  ModelShape config{
      .architecture = "glm_moe_dsa",
      .layers = 8,
      .vocabulary = 154880,
      .hidden = 6144,
      .intermediate = 12288,
      .heads = 64,
      .head_size = 256,
      .rope = {.positions = 202752, .theta = 1e6},
      .mixture = {.experts = 256, .experts_per_token = 8, .intermediate = 2048, .dense_layers = {0, 1, 2}},
      .latent = {.query_rank = 2048, .plain_size = 192, .index_heads = 32}};
  config.options["hybrid_tr3_tail"]["format"] = "exl3-trellis";
  config.options["quantization_config"] = {{"quant_method", "fp8"}, {"weight_block_size", {128, 128}}};
  return {"glm_5_8_layers_exl3_experts_nvfp4", config, WeightFormat::exl3_and_fp8, CacheFormat::nvfp4};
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
  cases.push_back(case_of({glm_5_cut(), prefill, 1, 65536, 803000, 3072}));
  return cases;
}

}  // namespace samebits::bench
