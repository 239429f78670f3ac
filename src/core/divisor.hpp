#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.hpp"

namespace samebits {

// Division by a multiplication that the host prepares: a GPU takes hundreds of cycles over an integer
// division.
struct Divisor {
  int value = 1;
  std::uint32_t multiplier = 1U << 31;
  int shift = 31;

  static constexpr Divisor of(int value) {
    const int shift = 31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)));
    return {value, static_cast<std::uint32_t>(ceil_div(std::uint64_t{1} << shift, value)), shift};
  }
  // Exact for every dividend that is not negative.
  [[nodiscard]] SAMEBITS_HD constexpr int divide(int dividend) const {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(dividend)} * multiplier >> shift);
  }
  [[nodiscard]] SAMEBITS_HD constexpr int remainder(int dividend) const {
    return dividend - divide(dividend) * value;
  }
};

}  // namespace samebits
