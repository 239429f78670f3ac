#pragma once

#include <span>

#include "core/variant.hpp"
#include "ops/attention/layout.hpp"
#include "samebits/attention.hpp"

namespace samebits::attention {

void check_cache_write(Checker& check, const CacheWrite& op);

std::span<const Variant<CacheWrite>> cache_write_kernels();

}  // namespace samebits::attention
