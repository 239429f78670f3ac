#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/config.hpp"
#include "runtime/layout.hpp"
#include "samebits/rope.hpp"

namespace samebits {

// With `partial_factor`, which is then the default, the config may rotate only a part of each head.
RopeConfig take_rope(Config& config, std::int64_t context_limit, std::int64_t head_size,
                     std::optional<double> partial_factor);

// One table serves all layers, and reaches only as far as the cache does.
CacheHandle declare_rope_table(Layout& layout, const RopeConfig& rope);

}  // namespace samebits
