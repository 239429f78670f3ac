// The entries of Exl3ExpertViews::table.
#pragma once

#include <cstdint>

namespace samebits::exl3_moe {

inline constexpr int kGate = 0;
inline constexpr int kUp = 1;
inline constexpr int kDown = 2;
inline constexpr int kProjections = 3;

// Every trellis is a whole number of these long.
inline constexpr std::int64_t kTrellisUnitBytes = 1024;

struct alignas(16) TableEntry {
  std::int32_t start;  // In trellis units.
  std::int32_t half_bits;
  std::int32_t input_exponent;
  std::int32_t intermediate;
};

}  // namespace samebits::exl3_moe
