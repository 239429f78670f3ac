#include "layers/rope.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "ops/attention/rope/yarn.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kRotaryUnit = 16;
constexpr double kTiny = 1e-30;
constexpr double kHuge = 1e30;

std::int64_t take_rotary_size(Config& options, std::int64_t head_size, std::optional<double> partial_factor) {
  if (!partial_factor) {
    options.allow_only("partial_rotary_factor", 1);
    return head_size;
  }
  options.drop({"mrope_section", "mrope_interleaved"});  // Text has the same position on every axis.
  const double factor = options.positive("partial_rotary_factor", partial_factor);
  const auto size = static_cast<std::int64_t>(static_cast<double>(head_size) * std::min(factor, 1.0));
  if (factor > 1 || size == 0 || size % kRotaryUnit != 0) {
    options.refuse_option("partial_rotary_factor",
                          fmt::format("= {} must choose a multiple of {} of a head's {} values", factor,
                                      kRotaryUnit, head_size));
  }
  options.means("rotary_dim", size, {"partial_rotary_factor"});
  return size;
}

RopeOptions take_yarn(Config& options, RopeConfig rope) {
  if (rope.theta == 1) options.refuse_option("rope_theta", "must be above 1 for YaRN");
  YarnScaling& yarn = rope.yarn.emplace();
  yarn.factor = options.positive_within("factor", 1, kHuge);
  yarn.original_positions = options.size("original_max_position_embeddings", rope.positions);
  yarn.beta_slow = options.positive_within("beta_slow", kTiny, kHuge, yarn.beta_slow);
  yarn.beta_fast = options.positive_within("beta_fast", yarn.beta_slow, kHuge, yarn.beta_fast);
  options.allow_only("truncate", true);

  // As in transformers, a weight of zero counts as absent, and the table needs both or neither.
  const auto gain = [&](const char* key) -> std::optional<double> {
    options.drop_if(key, 0);
    return options.has(key) ? std::optional(yarn_gain(yarn.factor, options.positive_within(key, kTiny, 1e3)))
                            : std::nullopt;
  };
  const std::optional<double> of_rotary = gain("mscale");
  const std::optional<double> of_all = gain("mscale_all_dim");
  yarn.attention_factor =
      options.positive_within("attention_factor", kTiny, kHuge,
                              of_rotary && of_all ? *of_rotary / *of_all : yarn_gain(yarn.factor, 1));

  // Qwen's users add YaRN to a config, and leave its max_position_embeddings as it was.
  const double stretched =
      std::min<double>(static_cast<double>(yarn.original_positions) * yarn.factor, Config::kMaxSize);
  rope.positions = std::max(rope.positions, static_cast<std::int64_t>(stretched));
  return {rope, of_all.value_or(1) * of_all.value_or(1)};
}

}  // namespace

// transformers 5 keeps everything in rope_parameters; before, rope_theta stood beside rope_scaling.
RopeOptions take_rope(Config& config, ModelSizes& sizes, std::int64_t head_size,
                      std::optional<double> partial_factor) {
  Config options = config.section(config.has("rope_parameters") ? "rope_parameters" : "rope_scaling");
  Config old_options = config.section("rope_scaling");
  for (const std::string& key : old_options.keys()) options.adopt(key, old_options, key);
  options.adopt("rope_type", options, "type");
  options.adopt("rope_theta", config, "rope_theta");
  options.adopt("partial_rotary_factor", config, "partial_rotary_factor");

  RopeConfig rope{.positions = sizes.context_limit,
                  .rotary_size = take_rotary_size(options, head_size, partial_factor),
                  .theta = options.positive_within("rope_theta", 1, kHuge, 10000)};
  const Json type = options.one_of("rope_type", {"default", "llama3", "yarn"}, "default");
  options.means("rope_type", type);
  if (type == "llama3") {
    const double factor = options.positive_within("factor", 1, kHuge);
    const double low = options.positive_within("low_freq_factor", kTiny, kHuge);
    rope.llama3 = {
        .factor = factor,
        .low_frequency_factor = low,
        .high_frequency_factor = options.positive_within("high_freq_factor", low, kHuge),
        .original_positions = options.size("original_max_position_embeddings", sizes.context_limit)};
  }
  const RopeOptions taken = type == "yarn" ? take_yarn(options, rope) : RopeOptions{rope};
  sizes.context_limit = taken.table.positions;
  options.refuse_untaken();
  return taken;
}

CacheHandle declare_rope_table(Layout& layout, const RopeConfig& rope) {
  const auto reachable = [rope](const CacheShape& cache) {
    RopeConfig part = rope;
    part.positions = std::min(rope.positions, cache.pages * cache.page_size);
    return part;
  };
  return layout.cache(fmt::format("rope_table {} {}", rope.theta, rope.yarn || rope.llama3),
                      {.dtype = DType::f32,
                       .shape =
                           [=](const CacheShape& cache) {
                             return Dims{reachable(cache).positions, rope.rotary_size};
                           },
                       .make = [=](const CacheShape& cache) { return make_rope_table(reachable(cache)); }});
}

}  // namespace samebits
