#pragma once

#include <cstdint>

namespace samebits::ptx {

// What L2 should do with the lines that a copy brings in; the values are those that createpolicy gives.
enum class Eviction : std::uint64_t { normal = 0x1000000000000000, first = 0x12F0000000000000 };

}  // namespace samebits::ptx
