#include "bench/model_cases.hpp"

#include <fmt/core.h>

#include <array>
#include <memory>
#include <utility>

namespace samebits::bench {
namespace {

DecoderConfig qwen3_8b() {
  return {.architecture = "qwen3",
          .layers = 36,
          .vocabulary = 151936,
          .hidden = 4096,
          .intermediate = 12288,
          .heads = 32,
          .kv_heads = 8,
          .head_size = 128,
          .norm_epsilon = 1e-6F,
          .rope = {.positions = 40960, .rotary_size = 128, .theta = 1e6},
          .qk_norm = true};
}

DecoderConfig qwen3_30b_a3b() {
  DecoderConfig config = qwen3_8b();
  config.architecture = "qwen3_moe";
  config.layers = 48;
  config.hidden = 2048;
  config.kv_heads = 4;
  config.mixture = {.experts = 128, .experts_per_token = 8, .intermediate = 768, .renormalize = true};
  return config;
}

}  // namespace

Case case_of(const ModelCase& which) {
  const std::string shape = which.phase == ModelCase::Phase::decode
                                ? fmt::format("decode_b{}_ctx{}", which.streams, which.context)
                                : fmt::format("prefill_{}", which.context);
  return {.family = which.model.config.mixture.experts > 0 ? "model_moe" : "model_dense",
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
    model.config.quantization.exl3 = model.format == exl3;
    cases.push_back(case_of({model, decode, 1, 1024, limits_us[0]}));
    cases.push_back(case_of({model, decode, 32, 1024, limits_us[1]}));
    cases.push_back(case_of({model, prefill, 1, 4096, limits_us[2]}));
  };
  // docs/performance.md says what the limits count.
  add({"qwen3_8b_fp8", qwen3_8b(), fp8}, {2655.86, 4146.57, 41740.08});
  add({"qwen3_8b_exl3_b4", qwen3_8b(), exl3}, {1532.12, 3022.83, 77295.41});
  add({"qwen3_30b_a3b_fp8", qwen3_30b_a3b(), fp8}, {1099.34, 9580.53, 22220.25});
  add({"qwen3_30b_a3b_exl3_b4", qwen3_30b_a3b(), exl3}, {631.2, 6146.24, 36194.16});
  return cases;
}

}  // namespace samebits::bench
