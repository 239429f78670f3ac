#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/config.hpp"
#include "runtime/forward.hpp"
#include "samebits/rope.hpp"

namespace samebits {

struct RopeOptions {
  RopeConfig table;
  double score_gain = 1;  // What DeepSeek's form of YaRN multiplies attention's scores by.
};

// With `partial_factor`, which is then the default, the config may rotate only a part of each head. YaRN may
// lengthen the context of `sizes`.
RopeOptions take_rope(Config& config, ModelSizes& sizes, std::int64_t head_size,
                      std::optional<double> partial_factor);

// One table serves all layers with that theta and kind of scaling, and reaches only as far as the cache does.
CacheHandle declare_rope_table(Layout& layout, const RopeConfig& rope);

}  // namespace samebits
