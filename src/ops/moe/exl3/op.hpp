// The entries of Exl3ExpertViews::table, and the twin and variants of Exl3Moe.
#pragma once

#include <cstdint>
#include <span>

#include "core/variant.hpp"
#include "ops/moe/call.hpp"
#include "samebits/moe.hpp"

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

inline moe::Sizes sizes_of(const Exl3Moe& op) {
  const Exl3ExpertViews& experts = op.experts;
  return {experts.table.shape[0] / experts.pieces, op.tokens.x.shape[-1],
          experts.intermediate_scales.shape[2], experts.pieces};
}

// One projection of a piece of an expert, without x and out. The table must be on the CPU.
Exl3Linear linear_of(const Exl3ExpertViews& experts, int expert, int projection);

void run_twin(const Exl3Moe& op);

std::span<const Variant<Exl3Moe>> kernel_variants();

}  // namespace samebits::exl3_moe
