// The table of cosines and sines. Frequencies and angles are rounded to f32 where transformers rounds them:
// models were trained with those angles, which stray from the exact ones by 0.01 at position 131072.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "core/check.hpp"
#include "core/parallel.hpp"
#include "numerics/elementary.hpp"
#include "ops/attention/rope/yarn.hpp"
#include "ops/rowwise/rows.hpp"
#include "samebits/rope.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kMaxPositions = std::int64_t{1} << 24;  // Each is exact in f32.
constexpr std::int64_t kMaxRotarySize = std::int64_t{1} << 16;
constexpr double kMaxTheta = 1e30;

void check_yarn(const Checker& check, const RopeConfig& config, const YarnScaling& yarn) {
  check.require(!config.llama3, "llama3 and yarn exclude each other");
  check.require(config.theta > 1, "yarn needs a theta above 1");
  check.require(yarn.factor >= 1 && yarn.factor <= kMaxTheta, "factor must be from 1 to {}, not {}",
                kMaxTheta, yarn.factor);
  check.require(yarn.original_positions > 0, "original_positions must be positive, not {}",
                yarn.original_positions);
  check.require(
      yarn.beta_slow >= 1 / kMaxTheta && yarn.beta_fast >= yarn.beta_slow && yarn.beta_fast <= kMaxTheta,
      "beta_slow {} must be positive and at most beta_fast {}", yarn.beta_slow, yarn.beta_fast);
  check.require(yarn.attention_factor >= 0 && yarn.attention_factor <= kMaxTheta,
                "attention_factor must be from 0 to {}, not {}", kMaxTheta, yarn.attention_factor);
}

void check_config(const RopeConfig& config) {
  const Checker check("rope table");
  check.require(config.positions >= 0 && config.positions <= kMaxPositions,
                "positions must be from 0 to {}, not {}", kMaxPositions, config.positions);
  check.require(config.rotary_size > 0 && config.rotary_size % 2 == 0 && config.rotary_size <= kMaxRotarySize,
                "rotary_size must be even and from 2 to {}, not {}", kMaxRotarySize, config.rotary_size);
  check.require(config.theta >= 1 && config.theta <= kMaxTheta, "theta must be from 1 to {}, not {}",
                kMaxTheta, config.theta);
  if (config.yarn) check_yarn(check, config, *config.yarn);
  if (!config.llama3) return;
  const Llama3Scaling& scaling = *config.llama3;
  check.require(std::isfinite(scaling.factor) && scaling.factor >= 1,
                "factor must be finite and at least 1, not {}", scaling.factor);
  check.require(scaling.low_frequency_factor > 0 && std::isfinite(scaling.high_frequency_factor) &&
                    scaling.high_frequency_factor >= scaling.low_frequency_factor,
                "low_frequency_factor {} must be positive and at most high_frequency_factor {}",
                scaling.low_frequency_factor, scaling.high_frequency_factor);
  check.require(scaling.original_positions > 0, "original_positions must be positive, not {}",
                scaling.original_positions);
}

double llama3_frequency(double frequency, const Llama3Scaling& scaling) {
  const double turns = static_cast<double>(scaling.original_positions) * frequency / (2 * std::numbers::pi);
  if (turns >= scaling.high_frequency_factor) return frequency;
  if (turns <= scaling.low_frequency_factor) return frequency / scaling.factor;
  const double blend =
      (turns - scaling.low_frequency_factor) / (scaling.high_frequency_factor - scaling.low_frequency_factor);
  return (1 - blend) * frequency / scaling.factor + blend * frequency;
}

// Pairs that turn often within the original context keep their frequency, slow ones have it divided by the
// factor, and those between get a blend.
float yarn_frequency(std::int64_t pair, float period, const RopeConfig& config, const YarnScaling& yarn) {
  const auto size = static_cast<double>(config.rotary_size);
  const auto pair_that_turns = [&](double turns) {
    const double ratio = static_cast<double>(yarn.original_positions) / (turns * 2 * std::numbers::pi);
    return size * elementary::detail::log2(ratio) / (2 * elementary::detail::log2(config.theta));
  };
  const double low = std::max(std::floor(pair_that_turns(yarn.beta_fast)), 0.0);
  const double high = std::min(std::ceil(pair_that_turns(yarn.beta_slow)), size - 1);
  const auto width = static_cast<float>(high == low ? 0.001 : high - low);
  const float kept = 1 - std::clamp(static_cast<float>(static_cast<double>(pair) - low) / width, 0.0F, 1.0F);
  return 1.0F / (static_cast<float>(yarn.factor) * period) * (1 - kept) + 1.0F / period * kept;
}

float frequency_of(std::int64_t pair, const RopeConfig& config) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(config.rotary_size);
  const auto period = static_cast<float>(elementary::pow(config.theta, exponent));
  if (config.yarn) return yarn_frequency(pair, period, config, *config.yarn);
  const float plain = 1.0F / period;
  return config.llama3 ? static_cast<float>(llama3_frequency(plain, *config.llama3)) : plain;
}

double magnitude_of(const RopeConfig& config) {
  if (!config.yarn) return 1;
  return config.yarn->attention_factor > 0 ? config.yarn->attention_factor
                                           : yarn_gain(config.yarn->factor, 1);
}

SAMEBITS_CPU_CLONES void fill_row(float position, const std::vector<float>& frequencies, double magnitude,
                                  float* row) {
  for (std::size_t pair = 0; pair < frequencies.size(); ++pair) {
    const float angle = position * frequencies[pair];
    const elementary::SinCos turn = elementary::sincos(angle);
    row[pair] = static_cast<float>(turn.cos * magnitude);
    row[frequencies.size() + pair] = static_cast<float>(turn.sin * magnitude);
  }
}

}  // namespace

Tensor make_rope_table(const RopeConfig& config) {
  check_config(config);
  const std::int64_t pairs = config.rotary_size / 2;
  std::vector<float> frequencies(pairs);
  parallel_for(pairs, pairs, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t pair = first; pair < end; ++pair) frequencies[pair] = frequency_of(pair, config);
  });
  Tensor table(DType::f32, {config.positions, config.rotary_size});
  parallel_for(config.positions, rows_per_piece(config.rotary_size),
               [&](std::int64_t first, std::int64_t end) {
                 for (std::int64_t position = first; position < end; ++position) {
                   fill_row(static_cast<float>(position), frequencies, magnitude_of(config),
                            table.as<float>() + position * config.rotary_size);
                 }
               });
  return table;
}

}  // namespace samebits
