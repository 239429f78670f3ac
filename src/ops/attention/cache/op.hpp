#pragma once

#include "core/check.hpp"
#include "samebits/attention.hpp"

namespace samebits::attention {

void check_cache_write(Checker& check, const CacheWrite& op);

}  // namespace samebits::attention
