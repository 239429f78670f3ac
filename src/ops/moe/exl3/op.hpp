#pragma once

#include "ops/moe/call.hpp"
#include "samebits/moe.hpp"

namespace samebits::exl3_moe {

inline moe::Sizes sizes_of(const Exl3Moe& op) {
  const Exl3ExpertViews& experts = op.experts;
  return {experts.table.shape[0] / experts.pieces, op.tokens.x.shape[-1],
          experts.intermediate_scales.shape[2], experts.pieces};
}

// One projection of a piece of an expert, without x and out. The table must be on the CPU.
Exl3Linear linear_of(const Exl3ExpertViews& experts, int expert, int projection);

void run_twin(const Exl3Moe& op);

}  // namespace samebits::exl3_moe
