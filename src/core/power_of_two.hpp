#pragma once

#include <bit>
#include <cstdint>

namespace samebits {

// The least power of two that is not below `count`.
constexpr std::int64_t power_of_two(std::int64_t count) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(count)));
}

}  // namespace samebits
