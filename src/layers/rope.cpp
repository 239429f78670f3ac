#include "layers/rope.hpp"

#include <fmt/core.h>

#include <algorithm>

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

}  // namespace

// transformers 5 keeps everything in rope_parameters; before, rope_theta stood beside rope_scaling.
RopeConfig take_rope(Config& config, std::int64_t context_limit, std::int64_t head_size,
                     std::optional<double> partial_factor) {
  Config options = config.section(config.has("rope_parameters") ? "rope_parameters" : "rope_scaling");
  Config old_options = config.section("rope_scaling");
  for (const std::string& key : old_options.keys()) options.adopt(key, old_options, key);
  options.adopt("rope_type", options, "type");
  options.adopt("rope_theta", config, "rope_theta");
  options.adopt("partial_rotary_factor", config, "partial_rotary_factor");

  RopeConfig rope{.positions = context_limit,
                  .rotary_size = take_rotary_size(options, head_size, partial_factor),
                  .theta = options.positive_within("rope_theta", 1, kHuge, 10000)};
  const Json type = options.one_of("rope_type", {"default", "llama3"}, "default");
  options.means("rope_type", type);
  if (type == "llama3") {
    const double factor = options.positive_within("factor", 1, kHuge);
    const double low = options.positive_within("low_freq_factor", kTiny, kHuge);
    rope.llama3 = {.factor = factor,
                   .low_frequency_factor = low,
                   .high_frequency_factor = options.positive_within("high_freq_factor", low, kHuge),
                   .original_positions = options.size("original_max_position_embeddings", context_limit)};
  }
  options.refuse_untaken();
  return rope;
}

CacheHandle declare_rope_table(Layout& layout, const RopeConfig& rope) {
  const auto reachable = [rope](const CacheShape& cache) {
    RopeConfig part = rope;
    part.positions = std::min(rope.positions, cache.pages * cache.page_size);
    return part;
  };
  return layout.cache("rope_table",
                      {.dtype = DType::f32,
                       .shape =
                           [=](const CacheShape& cache) {
                             return Dims{reachable(cache).positions, rope.rotary_size};
                           },
                       .make = [=](const CacheShape& cache) { return make_rope_table(reachable(cache)); }});
}

}  // namespace samebits
