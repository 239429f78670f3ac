#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/fused.hpp"
#include "samebits/rope.hpp"

namespace samebits {

std::span<const Variant<Rope>> rope_kernels();
std::span<const Variant<RopeCacheWrite>> rope_cache_write_kernels();

}  // namespace samebits
