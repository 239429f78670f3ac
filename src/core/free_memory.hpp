#pragma once

#include <cstddef>

#include "samebits/device.hpp"

namespace samebits {

// What the process can still allocate there. On the host, limits on the process and on its cgroup count too.
std::size_t obtainable_bytes(Device device);
// All that the device has, in use or not.
std::size_t installed_bytes(Device device);

}  // namespace samebits
