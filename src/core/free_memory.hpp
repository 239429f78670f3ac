#pragma once

#include <cstddef>

#include "samebits/device.hpp"

namespace samebits {

// What a GPU has free now, or all that the host has: its free memory is mostly lent to the page cache.
std::size_t obtainable_bytes(Device device);

}  // namespace samebits
