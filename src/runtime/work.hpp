#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

namespace samebits {

// Roughly what a pass takes on an H100, in seconds. The engine sizes its steps and counts its guesses by it.
struct Work {
  // In multiply-adds a second, as whole models reach them.
  static constexpr double kFp8Rate = 400e12;
  static constexpr double kSixteenBitRate = 225e12;
  static constexpr double kExpertsRate = 125e12;
  static constexpr double kAttentionRate = 190e12;
  static constexpr double kGatheringRate = 25e12;  // Of sparse attention.
  static constexpr double kRecurrenceRate = 3e12;  // In elements of a delta net's state.

  static constexpr double kLayerSeconds = 15e-6;  // Between the kernels of a decoding layer.
  static constexpr double kCacheBytesPerSecond = 2.5e12;
  static constexpr double reading(std::size_t weight_bytes) {
    return static_cast<double>(weight_bytes) / 3e12;
  }

  double per_row = 0;
  double per_pair = 0;              // Of a row and a position that it looks back on.
  double per_pass = 0;              // However few its rows are.
  double all_experts = 0;           // To read every routed expert.
  double expert_share = 0;          // Of those, what one row reads.
  std::int64_t expert_weights = 0;  // In the layer that has most.

  Work operator+(const Work& other) const {
    return {per_row + other.per_row,
            per_pair + other.per_pair,
            per_pass + other.per_pass,
            all_experts + other.all_experts,
            std::max(expert_share, other.expert_share),
            std::max(expert_weights, other.expert_weights)};
  }

  // Without attention. Reading and multiplying overlap, but not wholly.
  [[nodiscard]] double decoding(std::int64_t rows) const {
    const auto count = static_cast<double>(rows);
    return std::hypot(per_pass + all_experts * (1 - std::pow(1 - expert_share, count)), count * per_row);
  }
};

}  // namespace samebits
