// MiMo: mostly windows with sinks, a few layers of full attention, and experts without a shared one.
#pragma once

#include "layers/blueprint.hpp"

namespace samebits::mimo {

Blueprint read(Config& config, ModelSizes sizes);

}  // namespace samebits::mimo
