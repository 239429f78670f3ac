// What an engine refuses.
#pragma once

#include "runtime/forward.hpp"
#include "samebits/engine.hpp"

namespace samebits {

// Returns them with the defaults for `device` filled in.
EngineOptions checked_options(EngineOptions options, Device device);

// All but whether the cache can hold it.
void check_request(const Request& request, const ModelSizes& sizes);

}  // namespace samebits
